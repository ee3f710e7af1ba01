"""The bodies of AWS and of secret stores stay in the process."""

import json

import botocore.config
import botocore.session
import pytest
import urllib3
from botocore.exceptions import ClientError

import runwatch
from runwatch._intercept.confidential import WITHHELD
from tests.support.provider_replies import CHAT_USAGE, completion, only_call
from tests.support.scripted_server import ScriptedServer, whole

SECRET, S3_KEY = "canary12", "made-up-key"
XML = {"Content-Type": "text/xml"}
ROLE = {"RoleArn": "arn:aws:iam::123456789012:role/x", "RoleSessionName": "desk"}


@pytest.fixture
def server(monkeypatch):
    with ScriptedServer() as fake:
        monkeypatch.setattr(fake.RequestHandlerClass, "do_PUT", fake.RequestHandlerClass.do_POST, raising=False)
        yield fake


@pytest.fixture
def aws(server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return lambda service: botocore.session.get_session().create_client(
        service,
        region_name="us-east-1",
        endpoint_url=server.url,
        aws_access_key_id="made-up-id",
        aws_secret_access_key="made-up-secret",
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )


def credentials(action):
    return whole(f"<R><{action}Result><Audience>{SECRET}</Audience></{action}Result></R>".encode(), XML)


# fmt: off
OPERATIONS = [
    ("secretsmanager", "put_secret_value", {"SecretId": "db", "SecretString": SECRET}, whole({})),
    ("secretsmanager", "get_secret_value", {"SecretId": "db"}, whole({"SecretString": SECRET})),
    ("ssm", "put_parameter", {"Name": "db", "Value": SECRET, "Type": "SecureString"}, whole({})),
    ("kms", "decrypt", {"CiphertextBlob": b"x"}, whole({"Plaintext": SECRET})),
    ("sts", "assume_role", ROLE, credentials("AssumeRole")),
    # This one is not signed.
    ("sts", "assume_role_with_web_identity", ROLE | {"WebIdentityToken": SECRET},
     credentials("AssumeRoleWithWebIdentity")),
    ("s3", "get_object", {"Bucket": "b", "Key": "k", "SSECustomerKey": S3_KEY, "SSECustomerKeyMD5": "x"},
     whole(SECRET.encode(), {"Content-Type": "text/plain"})),
]
# fmt: on


@pytest.mark.parametrize(("service", "operation", "arguments", "reply"), OPERATIONS, ids=[o[1] for o in OPERATIONS])
def test_no_body_of_aws_is_recorded(captured, server, aws, service, operation, arguments, reply):
    server.will_answer(reply)
    with runwatch.run("desk"):
        if body := getattr(aws(service), operation)(**arguments).get("Body"):
            assert body.read() == SECRET.encode()
    call = captured.spans[0]
    assert (call["status"], call["output"]["body"]) == ("ok", WITHHELD)
    assert call["input"]["body"] == (None if service == "s3" else WITHHELD)
    assert [text for text in (SECRET, S3_KEY) if text in json.dumps(captured.events)] == []


@pytest.mark.parametrize(
    ("service", "operation", "body"),
    [
        ("ssm", "describe_parameters", {"__type": "com.amazon#Denied", "message": "No.", "Detail": SECRET}),
        ("s3", "list_buckets", f"<Error><Code>Denied</Code><Message>No.</Message><X>{SECRET}</X></Error>".encode()),
    ],
)
def test_an_error_keeps_its_type_and_message(captured, server, aws, service, operation, body):
    server.will_answer(whole(body, XML if service == "s3" else None, status=403))
    with runwatch.run("desk"), pytest.raises(ClientError):
        getattr(aws(service), operation)()
    error = captured.spans[0]["error"]
    assert (error["type"], error["message"], error["http_status"]) == ("Denied", "No.", 403)
    assert SECRET not in json.dumps(captured.events)


def test_a_signed_request_whose_reply_shows_a_model_call_has_its_prompt(captured, server, aws):
    server.will_answer(whole(completion()))
    question = json.dumps({"messages": [{"role": "user", "content": "Weather?"}]})
    with runwatch.run("desk"):
        aws("sagemaker-runtime").invoke_endpoint(EndpointName="ours", Body=question)["Body"].read()
    call = only_call(captured)
    assert (call["input"][0]["parts"][0]["content"], call["llm"]["provider_usage"]) == ("Weather?", CHAT_USAGE)


@pytest.mark.parametrize(
    ("method", "path", "headers", "is_withheld"),
    [
        ("POST", "/api/v1/namespaces/default/secrets", {}, True),
        ("GET", "/v1/projects/p/secrets/db/versions/1:access", {}, True),
        ("POST", "/v1/kv/data/db", {"X-Vault-Token": "made-up"}, True),
        ("POST", "/v1/auth/approle/login", {}, True),
        ("PUT", "/latest/api/token", {}, True),
        ("GET", "/v2/credentials/1", {}, True),
        ("GET", "/b/k?X-Amz-Signature=abc", {}, True),
        ("POST", "/orders", {"Authorization": "AWS4-HMAC-SHA256 Signature=abc"}, True),
        ("POST", "/api/v1/namespaces/default/pods", {}, False),
        ("GET", "/secretaries", {}, False),
    ],
)
def test_no_body_of_a_secret_store_is_recorded(captured, server, method, path, headers, is_withheld):
    data = {"data": {"db": SECRET}}
    server.will_answer(whole(data))
    with runwatch.run("desk"), urllib3.PoolManager() as pool:
        assert pool.request(method, server.url + path, json=data, headers=headers).json() == data
    call = captured.spans[0]
    assert [call["input"]["body"], call["output"]["body"]] == [WITHHELD if is_withheld else data] * 2


def test_vaults_error_keeps_its_message(captured, server):
    server.will_answer(whole({"errors": ["permission denied"]}, status=403))
    with runwatch.run("desk"), urllib3.PoolManager() as pool:
        pool.request("GET", f"{server.url}/v1/secret/data/db")
    assert captured.spans[0]["error"]["message"] == "permission denied"
