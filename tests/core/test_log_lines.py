import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from runwatch_processors.ingest.log_files.reader import Reader
from runwatch_processors.ingest.log_files.timestamps import AmbiguousDate, Timestamps
from tests.support.stream import Stream

PARIS = ZoneInfo("Europe/Paris")


def line(step, status, details=None, agent_id="worker", time="2026-12-01T02:00:00"):
    return json.dumps(
        {"timestamp": time, "agent_id": agent_id, "step_name": step, "status": status, "details": details}
    )


def imported(*lines, agent=""):
    reader, stream = Reader(agent, Timestamps(PARIS, None)), Stream()
    events = [event for text in lines for event in reader.read("log", text.encode())]
    if events := events + reader.end_of_file("log") + reader.finish():
        stream.receive(*events)
    return list(stream.runs.values()), {reason: tally.lines for reason, tally in reader.skipped.items()}


def test_each_top_level_step_of_an_id_is_a_run_and_a_uuid_names_the_first():
    agent_id = "6513270E-269E-4D37-B2A7-4DE452E6B438"
    runs, _ = imported(
        *(line("digest", status, agent_id=agent_id) for status in ("started", "completed", "started", "failed"))
    )
    assert [(run.agent, run.status) for run in runs] == [("digest", "ok"), ("digest", "failed")]
    assert runs[0].run_id == "6513270e269e4d37b2a74de452e6b438" != runs[1].run_id


def test_steps_nest_by_order_even_when_names_repeat():
    steps = [
        ("a", "started"),
        ("a", "started"),
        ("b", "started"),
        ("b", "completed"),
        ("a", "completed"),
        ("c", "started"),
    ]
    [run], _ = imported(*(line(*step) for step in steps), agent="mine")
    assert (run.agent, run.status, run.span_count, run.failed_step) == ("mine", "lost", 4, "c")


def test_a_job_that_died_and_starts_again_the_next_day_under_one_id_makes_two_runs():
    again = (line("digest", status, time="2026-12-02T02:00:00") for status in ("started", "completed"))
    runs, _ = imported(line("digest", "started"), line("post", "started"), *again)
    assert [(run.status, run.span_count) for run in runs] == [("lost", 2), ("ok", 1)]


@pytest.mark.parametrize("time", ["2026-12-01 02:00:00-24", "9" * 60, "tomorrow", "2026-12-01 02:00 EST"])
def test_a_timestamp_that_cannot_be_read_costs_only_its_line(time):
    runs, skipped = imported(line("a", "started", time=time), line("run", "completed"))
    assert (len(runs), skipped) == (1, {"with a timestamp that cannot be read": 1})


def test_steps_that_overlap_each_get_their_own_end():
    steps = [
        ("run", "started"),
        ("a", "started"),
        ("b", "started"),
        ("a", "completed"),
        ("b", "completed"),
        ("run", "completed"),
    ]
    [run], _ = imported(*(line(*step) for step in steps))
    assert (run.status, run.span_count, run.watched) == ("ok", 3, False)


def test_a_model_named_in_the_details_is_priced_and_one_that_is_not_is_unpriced():
    usage = {"token_usage": {"input": 1000, "output": "0"}}
    calls = (
        line("ask", "started", {"model": "gpt-4o"}),
        line("ask", "completed", usage),
        line("ask", "completed", usage),
    )
    [run], _ = imported(line("run", "started"), *calls, line("run", "completed"))
    assert (run.llm_calls, run.input_tokens, float(run.cost_usd), run.unpriced_calls) == (2, 2000, 0.0025, 1)


@pytest.mark.parametrize(
    "dress",
    [
        lambda text: f'web-1 | 2026-12-01 {{verbose}} {{"pid": 7}} INFO: {text} trailing',
        lambda text: json.dumps({"log": f"INFO {text}\n", "stream": "stdout"}),
        lambda text: text.replace("step_name", "Step_Name").replace("failed", " FAILED "),
        lambda text: json.dumps(json.loads(text), indent=2),
        lambda text: json.dumps([json.loads(text)], indent=2),
    ],
)
def test_a_record_is_found_however_it_is_dressed(dress):
    [run], skipped = imported(
        *dress(line("run", "failed", {"error": "Read timed out", "score": float("nan")})).splitlines()
    )
    assert (run.status, run.error_class, skipped) == ("failed", "timeout", {})


def test_skipped_lines_are_counted_by_reason():
    good = line("run", "completed")
    bad = ["banner", "{", line("a", "paused"), line("a", "started", time="02:00"), line("", "started"), "", good[:-9]]
    runs, skipped = imported(*bad, good)
    assert len(runs) == 1
    assert skipped == {
        "with no record": 2,
        "with a status that is not started, completed or failed": 1,
        "with a timestamp that cannot be read": 1,
        "with no `step_name`": 1,
        "with JSON that is cut off or broken": 1,
    }


@pytest.mark.parametrize(
    "written",
    [
        "2026-12-13T02:00:00",
        "2026-12-13 02:00:00,000",
        "2026-12-13t01:00:00z",
        "2026-12-13T03:00:00+0200",
        "2026/12/13 02:00",
        "13.12.2026 02:00:00",
        "12/13/2026 2:00 AM",
        "Sun, 13 Dec 2026 01:00:00 GMT",
        "December 13, 2026 02:00",
        1797123600,
        "1797123600.0",
        1797123600000,
        1797123600000000000,
    ],
)
def test_times_are_read_however_they_are_spelled(written):
    timestamps = Timestamps(PARIS, None)
    assert (
        timestamps.microseconds(timestamps.read(written)) == datetime(2026, 12, 13, 1, tzinfo=UTC).timestamp() * 10**6
    )


def test_a_date_that_can_be_read_two_ways_is_not_guessed():
    with pytest.raises(AmbiguousDate, match=r"log:1: .*01/02/2026.*--dates"):
        imported(line("run", "started", time="01/02/2026 03:00"))
    assert [Timestamps(None, order).read("01/02/2026 03:00").month for order in ("dmy", "mdy")] == [2, 1]


def test_a_run_across_the_end_of_summer_time_keeps_its_true_length():
    [run], _ = imported(
        line("run", "started", time="2026-10-25T02:50:00"), line("run", "completed", time="2026-10-25T02:10:00")
    )
    assert run.ended_us - run.started_us == 20 * 60 * 10**6
