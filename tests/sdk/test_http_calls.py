import asyncio
import http.client
import inspect
import json
import pickle
import urllib.error
import urllib.request
from contextlib import closing, suppress

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3

import runwatch
from tests.support.agents import agent, finish
from tests.support.fake_model import TEXT, USAGE
from tests.support.processes import free_port
from tests.support.provider_replies import counts

HEADERS = {"Authorization": "Bearer my-own-token", "Content-Type": "application/json", "X-Team": "post"}


def through(library):
    return lambda url, body: library.post(url, json=body, headers=HEADERS).text


def through_async(library):
    async def post(url, body):
        async with library.AsyncClient() as client:
            return (await client.post(url, json=body, headers=HEADERS)).text

    return lambda url, body: asyncio.run(post(url, body))


def through_aiohttp(url, body):
    async def post():
        async with aiohttp.ClientSession(headers=HEADERS) as session, session.post(url, json=body) as response:
            return await response.text()

    return asyncio.run(post())


def through_urllib(url, body):
    with suppress(urllib.error.HTTPError):  # swallowed, and its body never read
        return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), HEADERS)).read().decode()


def through_urllib3(url, body):
    reply = urllib3.request("POST", url, json=body, headers=HEADERS, retries=False, preload_content=False)
    return b"".join(reply.stream()).decode()


CLIENTS = {
    "httpx": through(httpx),
    "httpx2": through(httpx2),
    "httpx-async": through_async(httpx),
    "httpx2-async": through_async(httpx2),
    "requests": through(requests),
    "aiohttp": through_aiohttp,
    "urllib": through_urllib,
    "urllib3": through_urllib3,
}
each_client = pytest.mark.parametrize("post", CLIENTS.values(), ids=CLIENTS)


@each_client
def test_a_call_is_one_span_with_its_request_and_its_reply(captured, model, post):
    with runwatch.run("desk"):
        answer = json.loads(post(f"{model.url}/calendar?day=1&api_key=abc123", {"day": "today"}))

    span, _ = captured.spans
    assert (span["kind"], span["status"], span["name"]) == (
        "http",
        "ok",
        f"POST 127.0.0.1:{model.server_port}/calendar",
    )
    request, reply = span["input"], span["output"]
    assert (request["url"], request["body"]) == (f"{model.url}/calendar?day=1&api_key=[masked]", {"day": "today"})
    assert (request["headers"]["authorization"], request["headers"]["x-team"]) == ("[masked]", "post")
    assert (reply["status"], reply["body"], reply["headers"]["set-cookie"]) == (200, answer, "[masked]")
    assert answer["meetings"] == ["Stand-up ☕"]


@each_client
def test_a_401_shows_with_its_reply_even_when_the_agent_swallows_it(captured, model, post):
    model.statuses = [401]
    with runwatch.run("desk"):
        post(f"{model.url}/calendar", {})

    span, run = captured.spans
    assert (span["status"], span["error"]["http_status"], run["status"]) == ("failed", 401, "ok")
    assert span["output"]["body"]["error"]["message"] == "Not now, says the server. [masked]"


@each_client
def test_a_connection_that_fails_is_recorded_as_the_cause(captured, post):
    with pytest.raises(Exception, match=r"[Cc]onnect"), runwatch.run("desk"):
        post(f"http://127.0.0.1:{free_port()}/calendar", {})

    span, run = captured.spans
    assert (span["status"], "Connect" in span["error"]["type"]) == ("failed", True)
    assert run["error"]["cause_id"] == span["span_id"]


@each_client
def test_a_compatible_server_is_a_model_call_through_any_client(captured, model, post):
    body = {"model": "gpt-4o-mini", "messages": [], "stream": True, "stream_options": {"include_usage": True}}
    with runwatch.run("desk"):
        assert post(f"{model.url}/v1/chat/completions", body).endswith("data: [DONE]\n\n")

    call, _ = captured.spans
    assert (call["status"], counts(call), call["output"][0]["parts"][0]["content"]) == ("ok", USAGE, TEXT)


@each_client
def test_outside_a_run_nothing_is_recorded(captured, model, post):
    assert "meetings" in post(f"{model.url}/calendar", {})
    assert captured.events == []


def test_an_error_that_urllib_raises_unread_is_traced_to_its_call(captured, model):
    model.statuses = [403]
    with pytest.raises(urllib.error.HTTPError), runwatch.run("desk"):
        urllib.request.urlopen(f"{model.url}/calendar")
    assert captured.span("desk")["error"]["cause_id"] == captured.spans[0]["span_id"]


def test_patched_clients_behave_as_before(captured, model):
    async def get():
        async with (
            aiohttp.ClientSession() as session,
            session.get(model.url, headers=iter([("X-Team", "post")])) as reply,
        ):
            return reply.request_info.headers["X-Team"]

    with runwatch.run("desk"):
        assert asyncio.run(get()) == "post"
    assert inspect.iscoroutinefunction(httpx.Response.aclose)


def test_each_retry_that_urllib3_makes_beneath_requests_is_a_span(captured, model):
    model.statuses = [503, 503]
    session = requests.Session()
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(3, status_forcelist=[503])))
    with runwatch.run("desk"):
        response = session.get(f"{model.url}/calendar")

    assert [span["output"]["status"] for span in captured.spans[:-1]] == [503, 503, 200]
    assert pickle.loads(pickle.dumps(response)).json() == response.json()


def test_http_client_records_a_compressed_reply_however_it_is_read(captured, model):
    with runwatch.run("desk"), closing(http.client.HTTPConnection("127.0.0.1", model.server_port)) as connection:
        connection.request("GET", "/calendar", headers={"Accept-Encoding": "gzip"})
        response = connection.getresponse()
        assert response.readinto(bytearray(5)) == 5
        response.read1(5)
        response.read()
    assert captured.spans[0]["output"]["body"]["meetings"] == ["Stand-up ☕"]


def test_a_reply_over_the_limit_is_cut_visibly_and_one_that_is_not_text_is_only_measured(captured):
    def answer(request):
        return httpx.Response(200, content=b"x" * 3_000_000, headers={"Content-Type": request.url.path[1:]})

    with runwatch.run("desk"), httpx.Client(transport=httpx.MockTransport(answer)) as client:
        assert [len(client.get(f"http://files/{kind}").content) for kind in ("text/csv", "image/png")] == [
            3_000_000
        ] * 2

    text, image, _ = (span.get("output", {}).get("body") for span in captured.spans)
    assert (text.endswith("[cut from 3,000,000 bytes]"), image) == (True, "[3,000,000 bytes of image/png]")


def test_a_library_that_is_imported_in_the_middle_of_a_run_is_watched_too(gateway, model):
    script = f"""
        with runwatch.run("desk") as run:
            print(run.id)
            import httpx, requests
            httpx.get("{model.url}/one"), requests.get("{model.url}/two")
            assert "runwatch" not in repr(httpx.__loader__)
    """
    with agent(script, RUNWATCH_URL=gateway.url) as process:
        assert finish(process) == ""
    assert [name.rpartition("/")[2] for name in gateway.ended()] == ["one", "two", "desk"]
