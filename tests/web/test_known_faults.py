"""Time zones, huge runs, huge values and hostile text."""

import base64
import os
import re
from datetime import UTC, datetime
from urllib.parse import urlencode

from playwright.sync_api import expect

from runwatch._model.events import Error, Log, ModelCall, RunContext, Usage
from tests.support.builders import T0_S, Trace, fresh_name, us
from tests.web.test_journeys import SELECTED

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)
HOSTILE = '"></script></template></textarea><img src=x onerror=alert(1) class=injected>{{7*7}}'


def test_a_span_at_one_in_utc_is_at_three_everywhere_for_a_reader_two_hours_ahead(page, on_kafka):
    """ClickHouse is in Tokyo, and the services in New York."""
    trace, at = Trace(fresh_name()), datetime(2026, 1, 15, 1, tzinfo=UTC).timestamp() - T0_S
    on_kafka.store(trace.end("root", at=at))
    assert on_kafka.read(f"/api/runs/{trace.id}")["started_at"] == "2026-01-15T01:00:00Z"

    def visit(path, **parameters):
        page.goto(f"{on_kafka.api.url}{path}?{urlencode(parameters)}")

    visit(f"/runs/{trace.id}")
    expect(page.locator("#head .facts")).to_contain_text("03:00:00")
    expect(page.locator(".detail .facts")).to_contain_text("03:00:00")
    visit("/sql", q=f"SELECT started_at FROM runs WHERE run_id = '{trace.id}'")
    expect(page.get_by_label("Answer")).to_contain_text("03:00:00")
    visit("/", agent=trace.agent, since="2026-01-15T01:00Z", until="2026-01-15T02:00Z")
    expect(page.locator(".ticks-x").first).to_contain_text("03:00")
    expect(page.locator(".plot").first.locator("a:has(b)")).to_contain_text("03:00 to 15 Jan, 03:01")
    visit("/", agent=trace.agent, since="2026-01-01T00:00Z", until="2026-02-15T00:00Z")
    expect(page.locator(".plot").first.locator("a:has(b)")).to_contain_text("15 Jan, 00:00 to 16 Jan, 00:00")

    visit("/runs", agent=trace.agent)
    page.get_by_text("More filters").click()
    page.get_by_label("Started from").fill("2026-01-15T02:59")
    page.get_by_label("Started before").fill("2026-01-15T03:01")
    page.get_by_role("button", name="Apply").click()
    page.wait_for_url(re.compile("since=2026-01-15T00%3A59"))
    expect(page.locator(".runs tbody tr")).to_contain_text(["03:00:00"])
    expect(page.get_by_label("Started from")).to_have_value("2026-01-15T02:59")


def test_every_span_of_a_huge_run_can_be_reached_and_only_the_selected_ones_payload_loads(page, embedded):
    trace = Trace(fresh_name())
    steps = [trace.end(f"step {n}", at=n, input=f"payload-{n}") for n in range(9999)]
    embedded.store(*steps, trace.end("root", to=10_000))
    fetched = []
    page.on("request", lambda request: "/spans/" in request.url and fetched.append(request))

    assert "payload-" not in page.goto(f"/runs/{trace.id}").text()

    expect(page.locator(".detail h2")).to_have_text(trace.agent)
    page.get_by_role("tree").evaluate("list => list.scrollTop = list.scrollHeight / 2")
    page.get_by_role("treeitem").filter(has_text="step 5003").click()
    expect(page.locator(".detail")).to_contain_text("payload-5003")
    page.keyboard.press("End")
    expect(page.locator(".detail")).to_contain_text("payload-9998")
    expect(page.locator(SELECTED)).to_be_in_viewport()
    assert (len(fetched), page.get_by_role("treeitem").count() < 60) == (3, True)


def test_a_five_megabyte_picture_is_a_thumbnail_or_a_placeholder(page, embedded):
    trace, data = Trace(fresh_name()), base64.b64encode(PIXEL + os.urandom(3_750_000)).decode()
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    linked = {"type": "image_url", "image_url": {"url": "http://elsewhere.invalid/a.png"}}
    call = trace.call("gpt", input=[{"role": "user", "content": [picture, linked]}], error="Too large")
    embedded.store(call, trace.end("root", error="Too large"))

    page.goto(f"/runs/{trace.id}")

    expect(page.locator(".detail img")).to_have_js_property("naturalWidth", 1)
    assert "characters of encoded data" in page.locator("#evidence-Input").text_content()
    assert len(page.locator("main").text_content()) < 10_000


def hostile_run(trace, error, text):
    fields = {"input": {text: [text]}, "output": text, "attributes": {text: text, "url.full": text}}
    context = RunContext(session_id=HOSTILE, user_id=text, version=text, labels={text: text}, plan=[f"never{text}"])
    parts = [{"type": "blob", "mime_type": "image/png", "content": text}, {"type": "tool_call", "name": text}, text]
    call = ModelCall(model=text, provider=text, params={text: text}, usage=Usage(input_tokens=1, output_tokens=1))
    at = bool(error)
    return [
        trace.end(f"{HOSTILE}#1", at=at, kind="tool", **fields),
        trace.end(
            HOSTILE, at=at, kind="llm", llm=call, error=error, **fields | {"input": [{"role": text, "parts": parts}]}
        ),
        trace.snapshot(HOSTILE, {text: 1}),
        trace.snapshot(HOSTILE, {text: text}, at=1),
        Log(run_id=trace.id, time_us=us(0), level=text, message=text, attributes={text: text}),
        trace.end("root", at=at, error=error, context=context, **fields),
    ]


def test_what_an_agent_wrote_stays_text_on_every_page_and_in_the_export(page, embedded, tmp_path):
    good, failed, lost = Trace(HOSTILE), Trace(HOSTILE), Trace(HOSTILE)
    error = Error(type=HOSTILE, message=HOSTILE, traceback=HOSTILE)
    embedded.store(*hostile_run(good, None, HOSTILE), *hostile_run(failed, error, HOSTILE + "!"))
    embedded.store(lost.end("root", status="lost", error=error))
    run, export = f"/runs/{failed.id}", tmp_path / "run.html"
    assert embedded.command("export", failed.id, "--html", export).returncode == 0
    agent, since = urlencode({"agent": HOSTILE}), "since=2026-09-21"

    for path in (
        *(f"/?{agent}&{since}", f"/runs?{agent}&{urlencode({'q': HOSTILE})}", f"/alerts?{agent}", f"{run}/diff"),
        *(run, f"{run}?tab=state", f"{run}?tab=logs", f"/session?{urlencode({'id': HOSTILE})}", export.as_uri()),
        f"/sql?{urlencode({'q': f'SELECT {HOSTILE!r} AS run_id'})}",
    ):
        response = page.goto(path, wait_until="networkidle")
        assert response.ok, path
        expect(page.locator("main")).to_contain_text("</template></textarea><img src=x")
        assert page.locator(".injected, img").count() == 0, path
        assert path.startswith("file:") or "script-src 'self';" in response.headers["content-security-policy"]


def test_an_exported_run_works_with_no_network(page, embedded, tmp_path):
    trace, file = Trace(fresh_name()), tmp_path / "run.html"
    steps = trace.end("calendar", output="Stand-up"), trace.end("post", at=1, input="#morning", error="No such channel")
    embedded.store(*steps, trace.log("hello"), trace.end("root", to=2, error="No such channel"))
    assert embedded.command("export", "last", "--agent", trace.agent, "--html", file).stdout == ""
    asked = []
    page.on("request", lambda request: asked.append(request.url))

    page.goto(file.as_uri())

    expect(page.locator(".detail")).to_contain_text("#morning")
    page.keyboard.press("k")
    expect(page.locator(".detail")).to_contain_text("Stand-up")
    expect(page.locator(".logs")).to_contain_text("16:13:20.000")
    assert (asked, page.locator("a[href^='/']").count()) == ([file.as_uri()], 0)


def test_a_column_of_numbers_lines_up_though_it_begins_with_null(page):
    page.goto(f"/sql?{urlencode({'q': 'SELECT arrayJoin([NULL, 5]) AS n'})}")
    expect(page.get_by_label("Answer").locator(".number")).to_have_text(["n", "NULL", "5"])


def test_the_waterfalls_headers_fit_their_columns_on_a_phone(page, embedded):
    trace = Trace(fresh_name())
    embedded.store(trace.end("root"))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"/runs/{trace.id}")
    assert page.locator(".row.head > span").evaluate_all("all => all.every(it => it.scrollWidth <= it.clientWidth)")
