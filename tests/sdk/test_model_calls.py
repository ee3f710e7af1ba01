"""The real clients of OpenAI, Anthropic and Google, with no change to the code that uses them."""

import asyncio
import gc
import inspect

import anthropic
import openai
import pytest
from google import genai
from hypothesis import given
from hypothesis import strategies as st

import runwatch
from runwatch._intercept import streams
from runwatch._intercept.model_apis import read_reply
from tests.support.fake_model import TEXT, USAGE
from tests.support.provider_replies import counts

QUESTION = [{"role": "user", "content": "Weather?"}]
TOOL = {"name": "get_weather", "description": "The weather."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def openai_client(model, is_async=False, **options):
    return (openai.AsyncOpenAI if is_async else openai.OpenAI)(
        base_url=f"{model.url}/v1", api_key="my-own-key", **options
    )


def chat(model, is_async, stream, **options):
    return openai_client(model, is_async, **options).chat.completions.create(
        model="gpt-4o-mini",
        messages=[{"role": "system", "content": "Be brief."}, *QUESTION],
        tools=[{"type": "function", "function": TOOL}],
        temperature=0.2,
        **({"stream": True, "stream_options": {"include_usage": True}} if stream else {}),
    )


def responses(model, is_async, stream):
    return openai_client(model, is_async).responses.create(
        model="gpt-4o-mini",
        instructions="Be brief.",
        input="Weather?",
        tools=[{"type": "function", **TOOL}],
        temperature=0.2,
        stream=stream,
    )


def messages(model, is_async, stream):
    client = (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(base_url=model.url, api_key="my-own-key")
    return client.messages.create(
        model="claude-sonnet-4-6",
        system="Be brief.",
        messages=QUESTION,
        tools=[TOOL | {"input_schema": SCHEMA}],
        max_tokens=99,
        extra_body={"temperature": 0.2},
        stream=stream,
    )


def gemini(model, is_async, stream):
    client = model.gemini = genai.Client(api_key="my-own-key", http_options={"base_url": model.url})
    models = client.aio.models if is_async else client.models
    config = {"system_instruction": "Be brief.", "temperature": 0.2, "tools": [{"function_declarations": [TOOL]}]}
    generate = models.generate_content_stream if stream else models.generate_content
    return generate(model="gemini-2.5-flash", contents="Weather?", config=config)


def the_call(captured):
    [call] = (span for span in captured.spans if span["kind"] != "agent")
    return call


def text_of(call):
    return call["output"][0]["parts"][0]["content"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("ask", "provider", "served_model"),
    [
        (chat, "openai", "gpt-4o-mini-2024-07-18"),
        (responses, "openai", "gpt-4o-mini-2024-07-18"),
        (messages, "anthropic", "claude-sonnet-4-5-20250929"),
        (gemini, "google", "gemini-2.5-flash"),
    ],
)
def test_a_model_call_is_recorded_whole_in_the_normal_form(
    captured, model, ask, provider, served_model, is_async, stream
):
    async def converse():
        answer = ask(model, is_async, stream)
        answer = await answer if inspect.isawaitable(answer) else answer
        if stream:
            assert len([item async for item in answer] if is_async else list(answer)) > 1
        if is_async and ask is gemini:
            await model.gemini.aio.aclose()

    with runwatch.run("desk"):
        asyncio.run(converse())

    call = the_call(captured)
    assert (call["kind"], call["status"], call["llm"]["provider"], call["llm"]["model"]) == (
        "llm",
        "ok",
        provider,
        served_model,
    )
    assert call["input"] == [
        {"role": "system", "parts": [{"type": "text", "content": "Be brief."}]},
        {"role": "user", "parts": [{"type": "text", "content": "Weather?"}]},
    ]
    assert call["output"][0]["parts"] == [
        {"type": "text", "content": TEXT},
        {"type": "tool_call", "id": "call_1", "name": "get_weather", "arguments": {"city": "Oslo"}},
    ]
    assert counts(call).items() >= USAGE.items()
    assert ("get_weather" in str(call["llm"]["params"]["tools"]), "0.2" in str(call["llm"]["params"])) == (True, True)
    assert ("first_token_ms" in call["llm"], call["call_id"][-1]) == (stream, "1")
    assert call["attributes"]["url.full"].startswith(model.url)
    assert "my-own-key" not in str(captured.events)


def test_an_embedding_records_its_usage_and_not_its_vectors(captured, model):
    with runwatch.run("desk"):
        openai_client(model).embeddings.create(model="text-embedding-3-small", input="hello", encoding_format="float")
    call = the_call(captured)
    assert (call["output"], counts(call)) == ("[1 embedding]", {"input_tokens": 8})


def test_azure_is_known_by_its_path(captured, model):
    client = openai.AzureOpenAI(azure_endpoint=model.url, api_key="my-own-key", api_version="2026-01-01")
    with runwatch.run("desk"):
        client.chat.completions.create(model="my-deployment", messages=QUESTION)
    call = the_call(captured)
    assert (call["name"], call["llm"]["model"]) == ("my-deployment", "gpt-4o-mini-2024-07-18")
    assert call["attributes"]["http.request.headers"]["api-key"] == "[masked]"


def test_each_retry_is_a_call_and_the_last_refusal_is_the_cause_of_the_failure(captured, model):
    model.statuses = [500, 429]
    with pytest.raises(openai.RateLimitError), runwatch.run("desk"):
        chat(model, is_async=False, stream=False, max_retries=1)

    first, second, run = captured.spans
    assert [call["error"]["http_status"] for call in (first, second)] == [500, 429]
    assert second["error"]["message"] == second["output"]["error"]["message"] == "Not now, says the server. [masked]"
    assert run["error"]["cause_id"] == second["span_id"]


@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_a_stream_reaches_the_caller_undelayed_and_keeps_what_came_if_it_is_dropped(captured, model, ask):
    model.may_go_on.clear()
    with runwatch.run("desk"), ask(model, is_async=False, stream=True) as stream:
        assert isinstance(stream, openai.Stream | anthropic.Stream)
        assert stream.response.status_code == 200
        next(item for item in stream if "Sunny" in str(item))  # the server sends no more until the test ends

    call = the_call(captured)
    assert (call["status"], text_of(call)) == ("cancelled", "Sunny")
    assert "output_tokens" not in counts(call)


def test_a_stream_that_is_never_read_ends_with_its_run_and_is_corrected_if_it_is_read_later(captured, model):
    with runwatch.run("desk"):
        stream = chat(model, is_async=False, stream=True)
    assert the_call(captured)["status"] == "cancelled"

    list(stream)
    assert (captured.spans[-1]["status"], text_of(captured.spans[-1])) == ("ok", TEXT)


def test_a_stream_that_is_forgotten_ends_when_it_is_collected(captured, model):
    with runwatch.run("desk"):
        chat(model, is_async=False, stream=True)
        gc.collect()
        assert the_call(captured)["status"] == "cancelled"


def test_a_stream_without_usage_has_unknown_usage(captured, model):
    with runwatch.run("desk"):
        list(openai_client(model).chat.completions.create(model="gpt-4o-mini", messages=QUESTION, stream=True))
    call = the_call(captured)
    assert (call["status"], text_of(call), "provider_usage" in call["llm"]) == ("ok", TEXT, False)


@pytest.mark.parametrize(
    ("ending", "error_type"),
    [
        ({"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}, "overloaded_error"),
        (None, "APIConnectionError"),
    ],
)
def test_a_stream_that_breaks_off_is_a_failed_call_with_what_came(captured, model, ending, error_type):
    model.edit_stream = lambda events: [*events[:3], ending]
    with runwatch.run("desk"), pytest.raises(Exception, match=r"Busy|[Cc]onnection"):
        list(messages(model, is_async=False, stream=True))

    call = the_call(captured)
    assert (call["status"], call["error"]["type"], text_of(call)) == ("failed", error_type, "Sunny")
    assert counts(call) == {"input_tokens": 1000, "cache_read_tokens": 400}


def test_a_stream_that_the_server_closes_early_has_failed(captured, model):
    model.edit_stream = lambda events: events[:3]
    with runwatch.run("desk"):
        list(messages(model, is_async=False, stream=True))
    assert the_call(captured)["error"]["type"] == "IncompleteStream"


def test_a_fault_while_recording_a_chunk_does_not_reach_the_caller(captured, model, monkeypatch, caplog):
    monkeypatch.setattr(streams.Stream, "feed", lambda self, chunk: 1 / 0)
    with runwatch.run("desk"):
        chunks = list(chat(model, is_async=False, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == TEXT
    assert (len(model.requests), len(caplog.records)) == (1, 1)
    caplog.clear()


@given(st.lists(st.integers(1, 40), min_size=1), st.sampled_from(["\n", "\r\n", "\r"]))
def test_a_stream_reads_the_same_wherever_its_chunks_are_cut(sizes, line_end):
    pieces = ("内部", " café")
    text = "".join(
        f': ping\n\ndata: {{"choices":\ndata: [{{"delta":{{"content":"{piece}"}}}}]}}\n\n' for piece in pieces
    )
    data, stream = text.replace("\n", line_end).encode(), streams.ChatCompletions()
    while data:
        sizes.append(size := sizes.pop(0))
        stream.feed(data[:size])
        data = data[size:]
    assert read_reply(stream.body()).output[0]["parts"] == [{"type": "text", "content": "内部 café"}]
