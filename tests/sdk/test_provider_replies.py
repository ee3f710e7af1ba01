"""Where each provider puts its text, usage, tier and failures."""

import json
from contextlib import suppress

import groq
import httpx
import ollama
import openai
import pytest
from genai_prices.data import providers as priced_providers
from hypothesis import given
from hypothesis import strategies as st

import runwatch
from runwatch._intercept import providers
from runwatch._intercept.framing import JsonObjects
from runwatch._intercept.model_apis import read_reply
from runwatch._intercept.streams import AnyApi
from tests.fuzz.mutations import reshaped, seeded
from tests.support import provider_replies as replies
from tests.support.provider_replies import ALL_PARTS, CHAT_USAGE, chunk, completion, only_call, parts_of, response
from tests.support.scripted_server import Reply, ScriptedServer, json_lines, sse, whole

QUESTION = {"model": "some-model", "messages": [{"role": "user", "content": "Weather?"}]}
GEMINI_PATH, TO_GEMINI = "/v1beta/models/gemini-2.5-flash", {"contents": [{"parts": [{"text": "Weather?"}]}]}
GEMINI_USAGE = {"promptTokenCount": 1000, "candidatesTokenCount": 50}


@pytest.fixture
def server():
    with ScriptedServer() as fake:
        yield fake


@pytest.fixture
def chat(captured, server):
    """Asks through OpenAI's client, and returns the recorded call."""

    def ask(reply):
        server.will_answer(reply)
        with runwatch.run("desk"), suppress(openai.APIError):
            answer = replies.openai_client(server.url).chat.completions.create(**QUESTION, stream=reply.is_chunked)
            list(answer)
        return only_call(captured)

    return ask


@pytest.fixture
def post(captured, server):
    def ask(path, body, reply):
        server.will_answer(reply)
        with runwatch.run("desk"):
            httpx.post(server.url + path, json=body)
        return only_call(captured)

    return ask


def tool_piece(call_id=None, name=None, arguments="", index=0):
    return chunk({"tool_calls": [{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}]})


@pytest.mark.parametrize(
    "pieces",
    [
        [("a", "weather", '{"n":'), (None, None, "1}"), ("b", "clock", '{"n":'), (None, None, "2}")],
        [("a", "weather", ""), ("b", "clock", '{"n":2}'), ("a", None, '{"n":1}')],
        [("a", "weather", '{"n":'), ("a", "weather", "1}"), ("b", "clock", '{"n":2}')],
        [("", "weather", '{"n":1}'), ("", "clock", '{"n":2}')],
        [("a", "weather", '{"n":', 0), ("a", "clock", '{"n":2}', 1), (None, None, "1}", 0)],
    ],
    ids=["one index", "interleaved", "name repeated", "no ids", "one id"],
)
def test_parallel_tool_calls_stay_apart(chat, pieces):
    call = chat(sse(*(tool_piece(*piece) for piece in pieces), chunk({}, "tool_calls")))
    assert [(part["name"], part["arguments"]) for part in parts_of(call)] == [
        ("weather", {"n": 1}),
        ("clock", {"n": 2}),
    ]


def thinking(*texts):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text} for text in texts]}


@pytest.mark.parametrize(
    "reply",
    [
        sse(
            chunk({"content": [thinking("H")]}),
            chunk({"content": [thinking("mm."), {"type": "text", "text": "Sunny"}]}),
            chunk({"content": " today."}, "stop"),
        ),
        whole(
            {"choices": [{"message": {"content": [thinking("H", "mm."), {"type": "text", "text": "Sunny today."}]}}]}
        ),
    ],
    ids=["streamed", "whole"],
)
def test_mistrals_content_is_a_list_of_thinking_and_text(chat, reply):
    assert parts_of(chat(reply)) == ALL_PARTS[:2]


def test_groq_streams_its_usage_in_a_field_of_its_own(captured, server):
    last = chunk({"content": " today."}, "stop", x_groq={"usage": CHAT_USAGE}, service_tier="flex")
    server.will_answer(sse(chunk({"content": "Sunny"}, x_groq={"id": "req_1"}), last, "[DONE]"))
    with runwatch.run("desk"):
        list(groq.Groq(base_url=server.url, api_key="my-own-key").chat.completions.create(**QUESTION, stream=True))
    llm = only_call(captured)["llm"]
    assert (llm["provider_usage"], llm["service_tier"]) == (CHAT_USAGE, "flex")


@pytest.mark.parametrize(
    ("reply", "message", "status"),
    [
        (whole({"error": {"code": 429, "message": "Slow down."}}), "Slow down.", 429),
        (whole({"choices": [{"error": {"code": 502, "message": "It broke."}}]}), "It broke.", 502),
        (sse(chunk({"content": "Sun"}), chunk({}, "error", error={"code": 502, "message": "Gone."})), "Gone.", 502),
        (sse(chunk({"content": "Sun"}), chunk({}, x_groq={"error": "over_capacity"})), "over_capacity", None),
        (sse(chunk({"content": "Sun"}, "error"), "[DONE]"), "The model stopped with the reason `error`.", None),
        (
            whole(completion(finish_reason="insufficient_system_resource")),
            "The model stopped with the reason `insufficient_system_resource`.",
            None,
        ),
    ],
    ids=["OpenRouter", "OpenRouter's choice", "OpenRouter's stream", "Groq", "Mistral", "DeepSeek"],
)
def test_a_failure_inside_a_200_fails_the_call(chat, reply, message, status):
    call = chat(reply)
    assert (call["status"], call["error"]["message"], call["error"].get("http_status")) == ("failed", message, status)


def test_azures_header_names_the_model(chat):
    llm = chat(whole(completion("my-deployment"), {"x-ms-served-model": "gpt-4o-2024-11-20"}))["llm"]
    assert (llm["provider"], llm["model"]) == ("azure", "gpt-4o-2024-11-20")


@pytest.mark.parametrize(
    ("url", "fields", "provider"),
    [
        ("https://api.together.ai/v1", {"system_fingerprint": "vllm-0.23.0"}, "together"),
        ("https://bedrock-runtime.eu-west-1.amazonaws.com/openai/v1", {}, "aws"),
        ("https://a1b2.execute-api.eu-west-1.amazonaws.com/v1", {}, "openai"),
        ("https://runtime.sagemaker.eu-west-1.amazonaws.com/v1", {}, "local"),
        ("https://ours.services.ai.azure.com/models", {}, "azure"),
        ("https://us-central1-aiplatform.googleapis.com/v1", {}, "google"),
        ("https://router.huggingface.co/groq/openai/v1", {}, "huggingface_groq"),
        ("https://api.deepinfra.com/v1/openai", {"system_fingerprint": "vllm-0.23.0"}, "deepinfra"),
        ("http://gpu:11434/v1", {}, "ollama"),
        ("http://gpu:1234/v1", {}, "lmstudio"),
        ("http://gpu/v1", {"system_fingerprint": "fp_ollama"}, "ollama"),
        ("http://gpu/v1", {"system_fingerprint": "vllm-0.23.0"}, "vllm"),
        ("http://gpu/v1", {"kv_transfer_params": None}, "vllm"),
        ("http://gpu/v1", {"timings": {"predicted_n": 50}}, "llama.cpp"),
        ("http://gpu/v1", {"choices": [{"matched_stop": None}]}, "sglang"),
    ],
)
def test_the_provider_is_known_by_its_address_or_else_by_its_reply(captured, url, fields, provider):
    in_memory = httpx.MockTransport(lambda request: httpx.Response(200, json=completion(**fields)))
    with runwatch.run("desk"), httpx.Client(transport=in_memory, trust_env=False) as client:
        client.post(f"{url}/chat/completions", json=QUESTION)
    assert only_call(captured)["llm"]["provider"] == provider


def test_providers_have_the_ids_that_their_prices_have():
    unlisted = {"ollama", "huggingface", "deepinfra", "nebius", "nvidia", "sambanova"}
    assert set(providers._DOMAINS.values()) - {each.id for each in priced_providers} == unlisted


def test_the_billed_tools_of_a_response_are_counted(post):
    actions = [{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "search", "open_page")]
    output = [*actions, {"type": "file_search_call"}, {"type": "function_call"}]
    call = post("/v1/responses", {"model": "gpt-5", "input": "Hi"}, whole(response(output=output)))
    assert call["llm"]["tool_uses"] == {"web_search_call": 2, "file_search_call": 1}


def candidate(text, **fields):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **fields}]}


def test_geminis_stream_may_be_one_array(post):
    last = candidate(" today.", finishReason="STOP", groundingMetadata={"webSearchQueries": ["oslo", "", "rain"]})
    data = json.dumps([candidate("Sunny"), last | {"usageMetadata": GEMINI_USAGE}], indent=2).encode()
    reply = Reply([data[:99], data[99:]], {"Content-Type": "application/json", "X-Gemini-Service-Tier": "flex"})
    call = post(f"{GEMINI_PATH}:streamGenerateContent", TO_GEMINI, reply)

    assert (call["status"], parts_of(call), call["llm"]["provider_usage"]) == ("ok", [replies.TEXT_PART], GEMINI_USAGE)
    assert (call["llm"]["tool_uses"], call["llm"]["service_tier"]) == ({"google_search": 2}, "flex")


def test_the_running_counts_of_a_stream_that_is_cut_short_are_not_its_usage(post):
    reply = sse(candidate("Sunny") | {"usageMetadata": GEMINI_USAGE})
    call = post(f"{GEMINI_PATH}:streamGenerateContent?alt=sse", TO_GEMINI, reply)
    assert (call["error"]["type"], "provider_usage" in call["llm"]) == ("IncompleteStream", False)


def test_a_prompt_that_gemini_blocks_is_not_a_broken_stream(post):
    reply = sse({"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 9}})
    call = post(f"{GEMINI_PATH}:streamGenerateContent?alt=sse", TO_GEMINI, reply)
    assert (call["status"], call["output"][0]["finish_reason"]) == ("ok", "SAFETY")


def test_vertex_may_stream_another_makers_events(post):
    path = "/v1/projects/p/locations/l/publishers/mistralai/models/mistral-small:streamRawPredict"
    call = post(path, QUESTION | {"max_tokens": 9}, sse(chunk({"content": "Sunny today."}, "stop", usage=CHAT_USAGE)))
    assert (call["status"], parts_of(call), call["llm"]["provider_usage"]) == ("ok", [replies.TEXT_PART], CHAT_USAGE)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_gemini_interaction_is_a_model_call(captured, server, stream):
    server.will_answer(sse(*replies.INTERACTION_EVENTS) if stream else whole(replies.interaction()))
    client = replies.gemini_client(server.url)
    with runwatch.run("desk"):
        list(client.interactions.create(model="gemini-2.5-flash", input="Weather?", stream=stream))

    call = only_call(captured)
    assert (call["status"], call["llm"]["provider"], parts_of(call)) == ("ok", "google", ALL_PARTS)
    assert call["input"] == [{"role": "user", "parts": [{"type": "text", "content": "Weather?"}]}]
    assert call["llm"]["provider_usage"] == replies.INTERACTION_USAGE


OLLAMA_COUNTS = {"prompt_eval_count": 26, "eval_count": 9}
OLLAMA_END = {"model": "gpt-oss", "done": True, "done_reason": "stop", "eval_duration": 5} | OLLAMA_COUNTS


def ollama_chat(**message):
    return {"model": "gpt-oss", "done": False, "message": {"role": "assistant", "content": "", **message}}


@pytest.mark.parametrize(
    ("method", "reply"),
    [
        ("chat", whole(ollama_chat(thinking="Hmm.", content="Sunny today.") | OLLAMA_END)),
        ("chat", json_lines(ollama_chat(thinking="Hmm."), ollama_chat(content="Sunny today.") | OLLAMA_END)),
        ("generate", whole({"thinking": "Hmm.", "response": "Sunny today."} | OLLAMA_END)),
        (
            "generate",
            json_lines({"model": "m", "done": False, "thinking": "Hmm."}, {"response": "Sunny today."} | OLLAMA_END),
        ),
    ],
)
def test_ollamas_own_api_is_a_model_call_of_a_local_server(captured, server, method, reply):
    server.will_answer(reply)
    prompt = {"messages": QUESTION["messages"]} if method == "chat" else {"prompt": "Weather?"}
    with runwatch.run("desk"):
        list(getattr(ollama.Client(host=server.url), method)(model="gpt-oss", stream=reply.is_chunked, **prompt))

    call = only_call(captured)
    assert (call["status"], parts_of(call), call["output"][0]["finish_reason"]) == ("ok", ALL_PARTS[:2], "stop")
    assert (call["llm"]["provider"], call["llm"]["provider_usage"]) == ("ollama", OLLAMA_COUNTS)


COHERE_USAGE = {"billed_units": {"input_tokens": 5, "output_tokens": 9}, "tokens": {"input_tokens": 71}}
COHERE_CALL = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Oslo"}'}}
COHERE_EVENTS = [
    {"type": "message-start", "id": "1", "delta": {"message": {"role": "assistant", "content": [], "tool_calls": []}}},
    {"type": "tool-plan-delta", "delta": {"message": {"tool_plan": "Hmm."}}},
    {"type": "content-delta", "index": 0, "delta": {"message": {"content": {"text": "Sunny today."}}}},
    {"type": "tool-call-start", "index": 0, "delta": {"message": {"tool_calls": COHERE_CALL}}},
    {"type": "message-end", "delta": {"finish_reason": "TOOL_CALL", "usage": COHERE_USAGE}},
]
COHERE_MESSAGE = {
    "tool_plan": "Hmm.",
    "content": [{"type": "text", "text": "Sunny today."}],
    "tool_calls": [COHERE_CALL],
}
COHERE_V1 = {"text": "Sunny today.", "finish_reason": "COMPLETE", "meta": COHERE_USAGE}


@pytest.mark.parametrize(
    ("path", "reply", "parts"),
    [
        ("/v2/chat", whole({"id": "1", "message": COHERE_MESSAGE, "usage": COHERE_USAGE}), ALL_PARTS),
        ("/v2/chat", sse(*COHERE_EVENTS), ALL_PARTS),
        ("/v1/chat", whole(COHERE_V1), [replies.TEXT_PART]),
        (
            "/v1/chat",
            json_lines(
                {"event_type": "text-generation", "text": "Sunny today."},
                {"event_type": "stream-end", "response": COHERE_V1},
                content_type="application/stream+json",
            ),
            [replies.TEXT_PART],
        ),
    ],
)
def test_coheres_chat_is_a_model_call(post, path, reply, parts):
    call = post(path, QUESTION, reply)
    assert (call["status"], parts_of(call), call["llm"]["provider_usage"]) == ("ok", parts, COHERE_USAGE)


@given(st.lists(st.dictionaries(st.text('{}"\\é'), st.text('{}"\\é\n'))), st.integers(1, 30))
def test_json_objects_read_the_same_wherever_the_chunks_are_cut(objects, size):
    data, framing = json.dumps(objects, ensure_ascii=False).encode(), JsonObjects()
    assert [event for at in range(0, len(data), size) for event in framing.events(data[at : at + size])] == objects


@pytest.mark.parametrize(
    "events",
    [
        replies.CONVERSE_EVENTS,
        replies.CLAUDE_EVENTS,
        replies.INTERACTION_EVENTS,
        COHERE_EVENTS,
        [ollama_chat(tool_calls=[COHERE_CALL]), ollama_chat(content="Sunny") | OLLAMA_END],
        [tool_piece("a", "f", "{}"), chunk({"content": [thinking("H")]}), chunk({}, "stop", usage=CHAT_USAGE)],
        [{"delta": "Sunny"}, {"response": COHERE_V1}],
    ],
    ids=["converse", "claude", "interactions", "cohere", "ollama", "chat", "unknown"],
)
def test_an_event_of_any_shape_raises_nothing_and_seldom_costs_the_usage(events):
    rng, with_usage = seeded(str(events)), 0
    for _ in range(300):
        stream, odd = AnyApi(), rng.choice(events)
        for event in events:
            stream.add(json.loads(json.dumps(reshaped(rng, event) if event is odd else event)))
        with_usage += read_reply(stream.body()).usage is not None
        read_reply(reshaped(rng, stream.body()))
    assert with_usage > 150
