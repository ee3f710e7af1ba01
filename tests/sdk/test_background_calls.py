"""A model call that goes on in the background counts once, in the run that made it."""

from contextlib import nullcontext
from itertools import islice

import pytest

import runwatch
from runwatch._intercept import background
from tests.support import provider_replies as replies
from tests.support.provider_replies import interaction, model_calls, only_call, parts_of, response
from tests.support.scripted_server import ScriptedServer, sse, whole


@pytest.fixture
def server():
    with ScriptedServer() as fake:
        yield fake


@pytest.fixture(autouse=True)
def nothing_left_waiting():
    yield
    background._waiting.clear()


@pytest.fixture
def responses(server):
    return replies.openai_client(server.url).responses


def start(responses, **options):
    return responses.create(model="gpt-4o-mini", input="Weather?", background=True, **options)


def duration_ms(end):
    return (end["time_us"] - end["started_us"]) // 1000


@pytest.mark.parametrize("where", ["the same run", "another run", "no run"])
def test_a_response_that_is_fetched_until_it_is_complete_and_once_more_is_one_call(captured, server, responses, where):
    server.will_answer(*map(whole, [response("queued"), response("in_progress"), response(), response()]))

    def collect():
        assert [responses.retrieve("resp_1").status for _ in range(3)] == ["in_progress", "completed", "completed"]

    with runwatch.run("desk") as run:
        start(responses)
        accepted = only_call(captured)
        if where == "the same run":
            collect()
    if where != "the same run":
        with runwatch.run("collector") if where == "another run" else nullcontext():
            collect()

    call = only_call(captured)
    assert (accepted["status"], "provider_usage" in accepted["llm"]) == ("ok", False)
    assert (call["run_id"], call["status"], parts_of(call)) == (run.id, "ok", [replies.TEXT_PART])
    assert (call["llm"]["provider_usage"], call["input"]) == (replies.RESPONSES_USAGE, accepted["input"])
    assert duration_ms(call) > duration_ms(accepted)
    assert [span["kind"] for span in captured.spans].count("llm") == 2
    assert [span["kind"] for span in captured.spans].count("http") == (0 if where == "no run" else 3)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (response("cancelled", usage=replies.RESPONSES_USAGE), "ok"),
        (response("failed", usage=replies.RESPONSES_USAGE, error={"code": "server_error", "message": "Oh"}), "failed"),
    ],
)
def test_a_response_that_is_cancelled_or_fails_keeps_what_it_used(captured, server, responses, ending, status):
    server.will_answer(whole(response("queued")), whole(ending))
    with runwatch.run("desk"):
        responses.cancel(start(responses).id)

    call = only_call(captured)
    assert (call["status"], call["output"][0]["finish_reason"]) == (status, ending["status"])
    assert call["llm"]["provider_usage"] == replies.RESPONSES_USAGE


def test_a_stream_that_is_left_open_and_resumed_is_one_call(captured, server, responses):
    created = {"type": "response.created", "response": response("queued"), "sequence_number": 0}
    piece = {"type": "response.output_text.delta", "output_index": 0, "delta": "Sunny", "sequence_number": 1}
    server.will_answer(sse(created, piece), sse({"type": "response.completed", "response": response()}))
    with runwatch.run("desk"):
        first = start(responses, stream=True)
        next(first)
        list(responses.retrieve("resp_1", stream=True, starting_after=0))

    call = only_call(captured)
    assert (call["status"], parts_of(call)) == ("ok", [replies.TEXT_PART])
    assert call["llm"]["provider_usage"] == replies.RESPONSES_USAGE


def test_an_interaction_is_completed_by_fetching_it_and_its_counts_so_far_are_not_its_usage(captured, server):
    asked = {"type": "user_input", "content": [{"type": "text", "text": "Weather?"}]}
    so_far = interaction("in_progress", usage={"total_input_tokens": 1, "total_output_tokens": 1})
    server.will_answer(whole(so_far), whole(interaction(steps=[asked, *interaction()["steps"]])))
    client = replies.gemini_client(server.url)
    with runwatch.run("desk"):
        client.interactions.create(model="gemini-2.5-flash", input="Weather?", background=True)
        assert "provider_usage" not in only_call(captured)["llm"]
        client.interactions.get("v1_abc")

    call = only_call(captured)
    assert (call["llm"]["provider_usage"], parts_of(call)) == (replies.INTERACTION_USAGE, replies.ALL_PARTS)


def test_an_interactions_stream_that_times_out_and_is_resumed_has_its_whole_reply(captured, server):
    timeout = {"event_type": "error", "error": {"code": "gateway_timeout", "message": "Deadline expired."}}
    server.will_answer(sse(*replies.INTERACTION_EVENTS[:5], timeout), sse(*replies.INTERACTION_EVENTS[4:]))
    client = replies.gemini_client(server.url)
    with runwatch.run("desk"):
        list(islice(client.interactions.create(model="gemini-2.5-flash", input="Hi", background=True, stream=True), 6))
        list(client.interactions.get("v1_abc", stream=True, last_event_id="e3"))

    call = only_call(captured)
    assert (call["status"], parts_of(call)) == ("ok", replies.ALL_PARTS)
    assert call["llm"]["provider_usage"] == replies.INTERACTION_USAGE


def test_deleting_a_response_does_not_complete_it(captured, server, responses):
    server.will_answer(whole(response("queued")), whole({"id": "resp_1", "object": "response", "deleted": True}))
    with runwatch.run("desk"):
        responses.delete(start(responses).id)
    assert [span["kind"] for span in captured.spans] == ["llm", "http", "agent"]


def test_when_too_many_wait_the_oldest_stays_unpriced(captured, server, responses, monkeypatch):
    monkeypatch.setattr(background, "_MAX_BYTES", 25_000)
    ids = ["resp_1", "resp_2", "resp_3"]
    server.will_answer(*(whole(response(status, id=one)) for status in ("queued", "completed") for one in ids))
    with runwatch.run("desk"):
        for job in [start(responses) for _ in ids]:
            responses.retrieve(job.id)

    assert ["provider_usage" in call["llm"] for call in model_calls(captured)] == [False, True, True]
    assert not background.is_waiting()


def test_a_batch_is_one_call_without_usage(captured, server):
    batch = {"id": "batch_1", "object": "batch", "status": "validating"}
    done = batch | {"status": "completed", "model": "gpt-4o-mini", "usage": replies.RESPONSES_USAGE}
    server.will_answer(whole(batch), whole(done), whole(done))
    batches = replies.openai_client(server.url).batches
    with runwatch.run("desk"):
        batches.create(input_file_id="file-1", endpoint="/v1/responses", completion_window="24h")
        batches.retrieve("batch_1"), batches.cancel("batch_1")

    call = only_call(captured)
    assert (call["name"], call["status"], "provider_usage" in call["llm"]) == ("batches", "ok", False)
