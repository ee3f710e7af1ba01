"""A call is copied as `curl` with the body that it had, or not at all."""

import json

import httpx
import pytest

import runwatch
import runwatch.testing
from runwatch._model.wire import as_text
from runwatch_processors.analysis.reports import SpanReport
from runwatch_server.web.curl import as_curl
from tests.support.provider_replies import only_call

BEDROCK = "https://bedrock-runtime.eu-west-1.amazonaws.com/model/amazon.nova-lite-v1%3A0"
VERTEX = "https://aiplatform.googleapis.com/v1/projects/p/locations/global/publishers"
OPENAI, GEMINI = "https://api.openai.com/v1", "https://generativelanguage.googleapis.com/v1beta"
HELLO = [{"role": "user", "content": "Hello"}]
TO_CLAUDE = {
    "anthropic_version": "the-version",
    "max_tokens": 9,
    "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
}
CONVERSE = {
    "inferenceConfig": {"maxTokens": 9},
    "system": [{"text": "Be brief."}],
    "messages": [
        {"role": "user", "content": [{"text": "Hi"}, {"image": {"format": "png", "source": {"bytes": "AAAA"}}}]},
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "1", "name": "f", "input": {"a": 1}}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": [{"text": "Sunny"}]}}]},
    ],
}
INTERACTION = {
    "agent": "deep-research",
    "system_instruction": "Be brief.",
    "input": [
        {"type": "user_input", "content": [{"type": "image", "mime_type": "image/png", "data": "AAAA"}]},
        {"type": "function_call", "id": "1", "name": "f", "arguments": {"a": 1}},
        {"type": "function_result", "call_id": "1", "result": "Sunny"},
    ],
}


def command_for(url, body):
    """The request is answered in memory, and goes nowhere."""
    in_memory = httpx.MockTransport(lambda request: httpx.Response(200, json={}))
    with runwatch.testing.capture() as captured, httpx.Client(transport=in_memory, trust_env=False) as client:
        runwatch.init(handle_sigterm=False)
        with runwatch.run("desk"):
            client.post(url, json=body, headers={"Authorization": "Bearer my-own-key"})
    call = only_call(captured)
    known = {
        "input": as_text(call["input"]),
        "params": as_text(call["llm"].get("params")),
        "model": call["llm"].get("model", ""),
        "attributes": {name: as_text(value) for name, value in call["attributes"].items()},
    }
    return as_curl(SpanReport(**dict.fromkeys(SpanReport.__struct_fields__, "") | known))


@pytest.mark.parametrize(
    ("url", "body", "variable"),
    [
        (f"{BEDROCK}/converse", CONVERSE, "Bearer $AWS_BEARER_TOKEN_BEDROCK"),
        (f"{BEDROCK}/invoke", TO_CLAUDE, "Bearer $API_KEY"),
        (f"{VERTEX}/anthropic/models/claude-haiku-4-5@20251001:rawPredict", TO_CLAUDE, "Bearer $API_KEY"),
        (f"{GEMINI}/interactions", INTERACTION, "x-goog-api-key: $GEMINI_API_KEY"),
        (f"{OPENAI}/responses", {"prompt": {"id": "pmpt_1"}, "input": HELLO}, "Bearer $OPENAI_API_KEY"),
        (f"{OPENAI}/responses/compact", {"model": "gpt-5", "input": HELLO}, "Bearer $OPENAI_API_KEY"),
        ("https://api.cohere.com/v2/chat", {"model": "command-a", "messages": HELLO}, "Bearer $API_KEY"),
    ],
)
def test_the_command_has_the_address_and_the_body_that_were_sent(url, body, variable):
    head, document = command_for(url, body).removesuffix("JSON\n").split("<<'JSON'\n")
    assert (json.loads(document), url in head, variable in head) == (body, True, True)


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (f"{BEDROCK}/invoke", {"prompt": "Hello"}),
        (f"{BEDROCK}/converse", {"messages": [{"role": "user", "content": [{"document": {"name": "a"}}]}]}),
        (f"{GEMINI}/models/gemini-embedding-001:embedContent", {"content": {"parts": [{"text": "Hello"}]}}),
        (f"{OPENAI}/images/generations", {"model": "gpt-image-1", "prompt": "A cat"}),
        ("http://gpu:11434/api/embeddings", {"model": "m", "prompt": "Hello"}),
    ],
)
def test_a_call_that_cannot_be_made_again_gives_a_comment(url, body):
    assert command_for(url, body) == "# runwatch cannot make this request again from what it recorded.\n"
