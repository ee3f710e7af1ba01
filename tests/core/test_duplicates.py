"""Each case is tried in every order of arrival, one event at a time."""

from itertools import permutations

from runwatch._model.events import ModelCall, Usage
from tests.support.builders import Trace
from tests.support.stream import Stream


def counted(*events):
    """Model calls, their errors, input and output tokens, and tool calls."""
    results = set()
    for order in permutations(events):
        stream = Stream()
        for event in order:
            run = stream.receive(event)
        results.add((run.llm_calls, run.llm_errors, run.input_tokens, run.output_tokens, run.tool_calls))
    [result] = results
    return result


def test_a_parent_that_repeats_its_childrens_usage_adds_nothing():
    trace = Trace()
    root = trace.end("root", llm=ModelCall(usage=Usage(input_tokens=300, output_tokens=0)))
    assert counted(root, trace.call("a", (100, 0)), trace.call("b", (200, 0))) == (2, 0, 300, 0, 0)


def test_a_call_inside_a_call_counts_once_even_with_a_step_between():
    trace = Trace()
    events = (
        trace.call("outer", (10, 6), to=3),
        trace.end("send", parent="outer"),
        trace.call("inner", (10, 5), parent="send"),
    )
    assert counted(*events) == (1, 0, 10, 5, 0)


def test_a_call_made_by_a_tool_inside_a_call_is_another_call():
    trace = Trace()
    tool = trace.start("ask", parent="outer"), trace.end("ask", parent="outer", kind="tool")
    assert counted(trace.call("outer", (10, 5)), *tool, trace.call("inner", (10, 5), parent="ask")) == (2, 0, 20, 10, 1)


def test_each_retry_inside_a_wrapper_counts_and_the_wrapper_does_not():
    trace = Trace()
    first = trace.call("try#1", parent="outer", source="http", error="Error code: 429")
    second = trace.call("try#2", (10, 5), parent="outer", source="http", at=1)
    assert counted(trace.start("outer", kind="llm"), trace.call("outer", (10, 5), to=3), first, second) == (
        2,
        1,
        10,
        5,
        0,
    )


def test_a_wrappers_usage_is_used_where_the_inner_call_has_none():
    trace = Trace()
    outer, inner = trace.call("outer", (10, 5), to=3), trace.call("try#2", parent="outer", at=1)
    assert counted(outer, inner) == (1, 0, 10, 5, 0)
    assert counted(outer, inner, trace.call("try#1", parent="outer", error="Error code: 500")) == (2, 1, 10, 5, 0)


def test_two_sources_with_one_response_id_count_once_and_the_shorter_span_is_believed():
    trace = Trace()
    library = trace.call("library", (200, 31), source="library", call_id="msg_1", to=3)
    client = trace.call("client", (200, 30), source="client", call_id="msg_1", at=1, to=2)
    assert counted(library, client) == (1, 0, 200, 30, 0)


def test_calls_of_one_source_all_count_even_if_the_server_gives_them_one_id():
    trace = Trace()
    calls = [
        trace.call(f"{source}#{n}", (10, 5), source=source, call_id="same", at=n) for source in "ab" for n in (1, 2)
    ]
    assert counted(*calls[:2]) == counted(*calls) == (2, 0, 20, 10, 0)


def test_an_id_that_a_local_server_gives_out_again_does_not_merge_different_calls():
    trace = Trace()
    calls = (
        trace.call("a", (10, 0), source="a", call_id="1"),
        trace.call("b", (9000, 0), source="b", call_id="1", at=50),
    )
    tools = [trace.end(name, kind="tool", source=name, call_id="call_0") for name in ("search", "email")]
    assert counted(*calls, *tools) == (2, 0, 9010, 0, 2)


def test_each_correction_is_written_once_however_large_its_group_grows():
    stream, trace = Stream(), Trace()
    stream.receive(trace.start("outer", kind="llm"))
    for n in range(100):
        stream.receive(trace.call(f"try#{n}", (10, 5), parent="outer", at=n))
    # The first try is written again when it stops being the only call.
    assert sum(len(change.calls.corrections) for changes in stream.changes for change in changes.runs) == 102


def test_failed_duplicates_without_an_id_are_matched_by_time():
    trace = Trace()
    library = trace.call("library", source="library", error="500", to=3)
    client = trace.call("client", source="client", error="500", at=1, to=2)
    later = trace.call("fallback", source="client", error="500", at=4)
    assert counted(library, client, later) == (2, 2, 0, 0, 0)


def test_parallel_failures_seen_by_two_sources_count_once_each():
    trace = Trace()
    library = [trace.call(f"library#{n}", source="library", error="429", to=3) for n in (1, 2)]
    client = [trace.call(f"client#{n}", source="client", error="429", at=1, to=2) for n in (1, 2)]
    assert counted(*library, *client) == (2, 2, 0, 0, 0)


def test_parallel_calls_of_two_sources_are_not_duplicates_if_anything_tells_them_apart():
    trace = Trace()
    long = trace.call("a", (10, 5), source="a", call_id="1", to=3)
    assert counted(long, trace.call("b", (10, 5), source="b", call_id="2", at=1)) == (2, 0, 20, 10, 0)
    assert counted(long, trace.call("b", (11, 5), source="b", at=1)) == (2, 0, 21, 10, 0)
    failures = trace.call("a", source="a", error="x", to=3), trace.call("b", model="o3", source="b", error="x", at=1)
    assert counted(*failures) == (2, 2, 0, 0, 0)


def test_a_tool_reported_by_two_sources_counts_once_but_recursion_counts_each_time():
    trace = Trace()
    outer = trace.end("search#1", kind="tool", source="framework", to=3)
    assert counted(outer, trace.end("search#2", kind="tool", parent="search#1"))[-1] == 1
    assert counted(outer, trace.end("search#2", kind="tool", parent="search#1", source="framework"))[-1] == 2


def test_a_duplicate_that_arrives_later_moves_no_metric():
    stream, trace = Stream(), Trace()
    stream.receive(trace.call("inner", (10, 5), parent="outer"))
    stream.receive(trace.call("outer", (10, 5), to=3, input="the prompt"))

    first, second = (changes.runs[0].calls for changes in stream.changes[-2:])
    assert (len(first.finished), [call.input_tokens for call in first.spent]) == (1, [10])
    assert (len(second.finished), sum(call.input_tokens for call in second.spent)) == (0, 0)
