"""A reply that reports usage is a model call, and so is a request to an endpoint that bills. Nothing else is."""

import contextvars

import httpx
import pytest
import requests

import runwatch
from tests.support import provider_replies as replies
from tests.support.provider_replies import CHAT_USAGE, chunk, completion, model_calls, only_call, parts_of, response
from tests.support.scripted_server import ScriptedServer, sse, whole

QUESTION = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Weather?"}]}
PROMPT = [{"role": "user", "parts": [{"type": "text", "content": "Weather?"}]}]


@pytest.fixture
def server():
    with ScriptedServer() as fake:
        yield fake


@pytest.mark.parametrize(
    "reply",
    [
        whole(completion()),
        whole({"padding": "x" * 2_000_000} | completion()),
        sse(chunk({"content": "Sunny today."}, "stop", model="gpt-4o-mini", usage=CHAT_USAGE)),
        sse({"delta": "Sunny"}, {"delta": " today."}, {"usage": CHAT_USAGE}),
        whole({"answer": "Sunny today.", "usage": CHAT_USAGE}),
    ],
    ids=["whole", "huge", "streamed", "streamed in its own shape", "in its own shape"],
)
def test_a_reply_with_usage_is_a_model_call_at_any_url(captured, server, reply):
    server.will_answer(reply)
    with runwatch.run("desk"):
        httpx.post(f"{server.url}/our-gateway/ask", json=QUESTION)

    call = only_call(captured)
    [begun] = (event for event in captured.events if event["type"] == "start" and event["span_id"] == call["span_id"])
    assert (begun["kind"], call["name"], call["status"]) == ("http", "gpt-4o-mini", "ok")
    assert (call["input"], parts_of(call), call["llm"]["provider_usage"]) == (PROMPT, [replies.TEXT_PART], CHAT_USAGE)


def test_a_call_that_is_found_by_its_reply_counts_even_after_its_run_has_ended(captured, server):
    server.will_answer(whole(completion()))
    with runwatch.run("desk") as run:
        left_behind = contextvars.copy_context()
    left_behind.run(httpx.post, f"{server.url}/our-gateway/ask", json=QUESTION)
    call = only_call(captured)
    assert (call["llm"]["provider_usage"], call["run_id"] == run.id) == (CHAT_USAGE, False)


def test_a_call_that_is_found_by_its_reply_keeps_its_path_private_when_content_is(captured, server):
    server.will_answer(whole({"answer": "Sunny today.", "usage": CHAT_USAGE}))
    runwatch.init(capture_content=False)
    with runwatch.run("desk"):
        httpx.post(f"{server.url}/patients/jane", json={"prompt": "Weather?"})
    assert (only_call(captured)["llm"]["provider_usage"], "jane" in str(captured.events)) == (CHAT_USAGE, False)


@pytest.mark.parametrize(
    ("method", "path", "body", "reply"),
    [
        ("GET", "/v1/chat/completions/chatcmpl-1", None, completion()),
        ("POST", "/v1/chat/completions/chatcmpl-1", {"metadata": {}}, completion()),
        ("GET", "/v1/chat/completions", None, {"object": "list", "data": [completion()]}),
        ("GET", "/v1/responses/resp_1", None, response()),
        ("POST", "/v1/responses/resp_1/cancel", None, response()),
        ("POST", "/lookup", {"id": "resp_1"}, response()),
        ("POST", "/archive", completion(), completion()),
        ("POST", "/archive", {"record": completion()}, completion()),
        ("POST", "/v1/messages/count_tokens", QUESTION, {"input_tokens": 9}),
        ("POST", "/v1/responses/input_tokens", {"model": "m", "input": "Hi"}, {"input_tokens": 9}),
        ("POST", "/v4/tokenizer", QUESTION, {"id": "1", "usage": {"prompt_tokens": 9}}),
        ("POST", "/reports/query", {"model": "m", "month": 5}, {"model": "m", "data": [], "usage": CHAT_USAGE}),
        ("POST", "/v1/billing/summary", {}, {"text": "May", "usage": CHAT_USAGE}),
        ("POST", "/files", {"input": "a.txt"}, {"content": "Hi", "usage": {"bytes": 9, "quota": 99}}),
        ("POST", "/query", {"input": [0.5]}, {"matches": [], "usage": {"read_units": 5}}),
        ("POST", "/surveys/7/responses", {"input": "Yes"}, {"id": "1"}),
        ("POST", "/model/orders/invoke", {"input": "Yes"}, {"id": "1"}),
        ("POST", "/channels/7/messages", {"content": "Hi"}, {"content": "Hi"}),
    ],
)
def test_a_record_a_report_or_a_count_is_not_a_model_call(captured, server, method, path, body, reply):
    server.will_answer(whole(reply))
    with runwatch.run("desk"):
        httpx.request(method, server.url + path, json=body)
    assert (model_calls(captured), captured.spans[0]["output"]["body"]) == ([], reply)


def test_a_stream_without_usage_at_another_url_stays_a_plain_call_with_its_text(captured, server):
    server.will_answer(sse({"jsonrpc": "2.0", "result": {"text": "Hi"}}))
    with runwatch.run("desk"):
        answer = httpx.post(f"{server.url}/mcp", json={"method": "tools/call"}).text
    assert (captured.spans[0]["kind"], captured.spans[0]["output"]["body"]) == ("http", answer)


def test_a_stored_prompt_needs_no_model(captured, server):
    server.will_answer(whole(response()))
    with runwatch.run("desk"):
        replies.openai_client(server.url).responses.create(prompt={"id": "pmpt_1", "variables": {"city": "Oslo"}})

    call = only_call(captured)
    assert (call["name"], call["llm"]["model"]) == ("gpt-4o-mini-2024-07-18", "gpt-4o-mini-2024-07-18")
    assert call["llm"]["params"] == {"prompt": {"id": "pmpt_1", "variables": {"city": "Oslo"}}}
    assert call["llm"]["provider_usage"] == replies.RESPONSES_USAGE


def test_a_compaction_is_a_model_call(captured, server):
    output = [{"type": "web_search_call", "id": "ws_1"}, {"type": "compaction", "encrypted_content": "abc"}]
    server.will_answer(whole({"object": "response.compaction", "output": output, "usage": replies.RESPONSES_USAGE}))
    with runwatch.run("desk"):
        replies.openai_client(server.url).responses.compact(model="gpt-5", previous_response_id="resp_0")

    llm = only_call(captured)["llm"]
    assert (llm["model"], llm["provider_usage"], "tool_uses" in llm) == ("gpt-5", replies.RESPONSES_USAGE, False)


@pytest.mark.parametrize(
    ("ask", "reply", "output"),
    [
        (
            lambda client, url: client.images.generate(model="the-model", prompt="A cat"),
            whole({"created": 1, "data": [{"b64_json": "AAAA"}] * 2}),
            "[2 images]",
        ),
        (
            lambda client, url: client.audio.speech.create(model="the-model", voice="alloy", input="Hello"),
            whole(b"\xff" * 1000, {"Content-Type": "audio/mpeg"}),
            "[1,000 bytes of audio/mpeg]",
        ),
        (
            lambda client, url: client.audio.transcriptions.create(model="the-model", file=("a.wav", b"\xff")),
            whole({"text": "Sunny today."}),
            [{"role": "assistant", "parts": [replies.TEXT_PART]}],
        ),
        (
            lambda client, url: requests.post(
                f"{url}/v1/audio/transcriptions", data={"model": "the-model"}, files={"file": b"\xff"}
            ),
            whole(b"Hello", {"Content-Type": "text/plain"}),
            "Hello",
        ),
        (
            lambda client, url: httpx.post(f"{url}/v1/rerank", json={"model": "the-model", "documents": ["a"]}),
            whole({"results": [{"index": 0}]}),
            {"results": [{"index": 0}]},
        ),
    ],
    ids=["image", "speech", "transcription", "transcription by requests", "rerank"],
)
def test_an_endpoint_that_bills_is_a_model_call_even_without_usage(captured, server, ask, reply, output):
    server.will_answer(reply)
    with runwatch.run("desk"):
        ask(replies.openai_client(server.url), server.url)

    call = only_call(captured)
    assert (call["status"], call["llm"]["model"], call["output"]) == ("ok", "the-model", output)
    assert "provider_usage" not in call["llm"]
