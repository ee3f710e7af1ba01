"""Amazon Bedrock, through the real botocore."""

import json

import pytest
from botocore.exceptions import ClientError, EventStreamError
from hypothesis import given
from hypothesis import strategies as st

import runwatch
from runwatch._intercept.confidential import WITHHELD
from runwatch._intercept.framing import AwsEventStream
from tests.support import provider_replies as replies
from tests.support.provider_replies import CLAUDE_ON_BEDROCK, only_call, parts_of
from tests.support.scripted_server import ScriptedServer, aws_chunks, aws_events, whole

QUESTION = {"system": [{"text": "Be brief."}], "messages": [{"role": "user", "content": [{"text": "Weather?"}]}]}
TO_CLAUDE = json.dumps({"max_tokens": 99, "system": "Be brief.", "messages": [{"role": "user", "content": "Weather?"}]})
PROMPT = [
    {"role": "system", "parts": [{"type": "text", "content": "Be brief."}]},
    {"role": "user", "parts": [{"type": "text", "content": "Weather?"}]},
]
ARN = "arn:aws:bedrock:us-east-1:123456789012"


@pytest.fixture
def server():
    with ScriptedServer() as fake:
        yield fake


@pytest.fixture
def bedrock(server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return replies.bedrock_client(server.url)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_converse_is_a_model_call(captured, server, bedrock, stream):
    server.will_answer(aws_events(*replies.CONVERSE_EVENTS) if stream else whole(replies.CONVERSE))
    with runwatch.run("desk"):
        if stream:
            events = bedrock.converse_stream(modelId=CLAUDE_ON_BEDROCK, **QUESTION)["stream"]
            assert list(events) == replies.CONVERSE_EVENTS
        else:
            bedrock.converse(modelId=CLAUDE_ON_BEDROCK, **QUESTION)

    call = only_call(captured)
    assert (call["status"], call["input"], parts_of(call)) == ("ok", PROMPT, replies.ALL_PARTS)
    assert (call["llm"]["provider"], call["llm"]["model"]) == ("aws", CLAUDE_ON_BEDROCK)
    assert (call["llm"]["provider_usage"], "first_token_ms" in call["llm"]) == (replies.CONVERSE_USAGE, stream)
    assert (call["output"][0]["finish_reason"], "made-up" in str(captured.events)) == ("tool_use", False)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_invoke_keeps_the_id_that_decides_the_price(captured, server, bedrock, stream):
    server.will_answer(aws_chunks(*replies.CLAUDE_EVENTS) if stream else whole(replies.CLAUDE))
    invoke = bedrock.invoke_model_with_response_stream if stream else bedrock.invoke_model
    with runwatch.run("desk"):
        list(invoke(modelId=CLAUDE_ON_BEDROCK, body=TO_CLAUDE)["body"])

    call = only_call(captured)
    assert (call["status"], call["input"], parts_of(call)) == ("ok", PROMPT, [replies.TEXT_PART])
    assert (call["llm"]["model"], call["llm"]["provider_usage"]) == (CLAUDE_ON_BEDROCK, replies.CLAUDE_USAGE)


@pytest.mark.parametrize("stream", [False, True], ids=["headers", "metrics"])
def test_counts_that_only_bedrock_gives_take_the_shape_of_converses(captured, server, bedrock, stream):
    metrics = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 20, "outputTokenCount": 100}}
    headers = {"X-Amzn-Bedrock-Input-Token-Count": "20", "X-Amzn-Bedrock-Output-Token-Count": "100"}
    server.will_answer(
        aws_chunks({"generation": "Sunny"}, {"generation": " today.", "stop_reason": "stop"} | metrics)
        if stream
        else whole({"generation": "Sunny today.", "stop_reason": "stop"}, headers)
    )
    invoke = bedrock.invoke_model_with_response_stream if stream else bedrock.invoke_model
    with runwatch.run("desk"):
        list(invoke(modelId="meta.llama3-8b-instruct-v1:0", body='{"prompt": "Weather?"}')["body"])

    call = only_call(captured)
    assert (call["status"], parts_of(call)) == ("ok", [replies.TEXT_PART])
    assert call["llm"]["provider_usage"] == {"inputTokens": 20, "outputTokens": 100}


@pytest.mark.parametrize(
    ("asked", "routed_to", "model"),
    [
        (f"{ARN}:inference-profile/{CLAUDE_ON_BEDROCK}", None, CLAUDE_ON_BEDROCK),
        ("arn:aws:bedrock:us-east-1::foundation-model/amazon.nova-lite-v1:0", None, "amazon.nova-lite-v1:0"),
        (f"{ARN}:application-inference-profile/a1b2", None, f"{ARN}:application-inference-profile/a1b2"),
        (f"{ARN}:default-prompt-router/claude:1", f"{ARN}:inference-profile/{CLAUDE_ON_BEDROCK}", CLAUDE_ON_BEDROCK),
    ],
)
def test_an_arn_gives_the_model_if_it_names_one(captured, server, bedrock, asked, routed_to, model):
    server.will_answer(whole(replies.CONVERSE | {"trace": {"promptRouter": {"invokedModelId": routed_to}}}))
    with runwatch.run("desk"):
        bedrock.converse(modelId=asked, **QUESTION)
    assert only_call(captured)["llm"]["model"] == model


@pytest.mark.parametrize(
    ("fields", "headers", "tier"),
    [
        ({"serviceTier": {"type": "flex"}}, {}, "flex"),
        ({}, {"X-Amzn-Bedrock-Service-Tier": "priority"}, "priority"),
        ({"serviceTier": {"type": "default"}, "performanceConfig": {"latency": "optimized"}}, {}, "optimized"),
    ],
)
def test_the_tier_is_read_from_the_body_or_a_header(captured, server, bedrock, fields, headers, tier):
    server.will_answer(whole(replies.CONVERSE | fields, headers))
    with runwatch.run("desk"):
        bedrock.converse(modelId=CLAUDE_ON_BEDROCK, **QUESTION)
    assert only_call(captured)["llm"]["service_tier"] == tier


def test_a_refusal_has_the_type_that_its_header_gives(captured, server, bedrock):
    headers = {"x-amzn-ErrorType": "ThrottlingException:http://internal.amazon.com/coral/"}
    server.will_answer(whole({"message": "Too many tokens."}, headers, status=429))
    with pytest.raises(ClientError), runwatch.run("desk"):
        bedrock.converse(modelId=CLAUDE_ON_BEDROCK, **QUESTION)

    error = only_call(captured)["error"]
    assert (error["type"], error["message"], error["http_status"]) == ("ThrottlingException", "Too many tokens.", 429)


def test_an_exception_inside_a_stream_fails_the_call_and_keeps_what_came(captured, server, bedrock):
    server.will_answer(aws_events(*replies.CONVERSE_EVENTS[:4], {"modelStreamErrorException": {"message": "Broke."}}))
    with runwatch.run("desk"):
        with pytest.raises(EventStreamError):
            list(bedrock.converse_stream(modelId=CLAUDE_ON_BEDROCK, **QUESTION)["stream"])
        assert only_call(captured)["status"] == "failed"

    call, _ = captured.spans
    assert (call["status"], call["error"]) == ("failed", {"type": "ModelStreamErrorException", "message": "Broke."})
    assert (parts_of(call), "provider_usage" in call["llm"]) == (replies.ALL_PARTS[:2], False)


def test_a_stream_that_is_closed_early_is_cancelled(captured, server, bedrock):
    server.will_answer(aws_events(*replies.CONVERSE_EVENTS))
    with runwatch.run("desk"):
        stream = bedrock.converse_stream(modelId=CLAUDE_ON_BEDROCK, **QUESTION)["stream"]
        next(event for event in stream if "today" in str(event))
        stream.close()
        call = only_call(captured)
    assert (call["status"], parts_of(call)) == ("cancelled", replies.ALL_PARTS[:2])


def test_counting_tokens_is_not_a_model_call(captured, server, bedrock):
    server.will_answer(whole({"inputTokens": 20}))
    with runwatch.run("desk"):
        bedrock.count_tokens(modelId=CLAUDE_ON_BEDROCK, input={"converse": QUESTION})
    assert (captured.spans[0]["kind"], captured.spans[0]["input"]["body"]) == ("http", WITHHELD)


@given(st.integers(1, 300), st.binary(max_size=40))
def test_events_read_the_same_wherever_the_chunks_are_cut_and_whatever_follows(size, rubbish):
    data, framing = b"".join(aws_events(*replies.CONVERSE_EVENTS).chunks) + rubbish, AwsEventStream()
    events = [event for at in range(0, len(data), size) for event in framing.events(data[at : at + size])]
    assert events[: len(replies.CONVERSE_EVENTS)] == replies.CONVERSE_EVENTS
