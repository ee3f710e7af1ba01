"""What a diagnosis shows: the agent's own frames, the reply that did not parse, arguments, steps and budgets."""

import json
import traceback
from decimal import Decimal

import pytest
from msgspec.structs import replace

from runwatch._model.events import Error, RunContext
from runwatch_processors.analysis.diagnosis.frames import own_frames
from runwatch_processors.analysis.diagnosis.steps import PastStep
from runwatch_processors.analysis.diagnosis.verdict import Background, diagnose
from runwatch_processors.analysis.reports import Payloads
from runwatch_processors.analysis.tree import Tree
from tests.support.builders import Trace, span_id
from tests.support.stream import tree_of

BAD_JSON = Error(type="JSONDecodeError", message="Expecting value: line 1 column 1 (char 0)")


def stack(*files):
    frames = "".join(f'  File "{file}", line 7, in work\n    go()\n    ^^^^\n' for file in files)
    return f"Traceback (most recent call last):\n{frames}KeyError: 'day'\n"


def diagnosis(*events, **payloads):
    return diagnose(tree_of(*events), Background(payloads={span_id(name): one for name, one in payloads.items()}))


def said(text):
    return Payloads(output=json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": text}]}]))


@pytest.mark.parametrize(
    "foreign",
    [
        "/usr/lib/python3.11/json/decoder.py",
        "/usr/lib64/python3.12/json/decoder.py",
        "/usr/lib/python3/dist-packages/yaml/parser.py",
        "/app/.venv/lib/python3.12/site-packages/openai/_client.py",
        "/app/.venv/bin/uvicorn",
        "/home/ana/.local/share/uv/python/cpython-3.13.1-linux-x86_64-gnu/lib/python3.13t/json/decoder.py",
        "/opt/conda/envs/app/lib/python3.11/asyncio/tasks.py",
        "<frozen importlib._bootstrap>",
        "pandas/_libs/index.pyx",
        "/src/runwatch/producer/runwatch/_scopes.py",
        "/src/runwatch/producer/runwatch/_intercept/httpx.py",
        r"C:\Program Files\Python312\Lib\json\decoder.py",
        r"C:\Users\ana\miniconda3\envs\app\lib\json\decoder.py",
        r"D:\app\.venv\Lib\site-packages\openai\_client.py",
    ],
)
def test_frames_of_python_packages_and_runwatch_are_left_out(foreign):
    assert [frame.file for frame in own_frames([stack("/app/agent.py", foreign)])] == ["/app/agent.py"]


@pytest.mark.parametrize(
    "own", ["/app/lib/json.py", "/src/runwatch/agent.py", "/src/my-packages/a.py", r"D:\app\lib\email.py", "<string>"]
)
def test_the_agents_frames_are_kept_whatever_its_folders_are_called(own):
    assert [frame.file for frame in own_frames([stack("/app/agent.py", own)])] == ["/app/agent.py", own]


def test_an_outer_spans_traceback_serves_when_the_inner_has_no_own_frame_and_an_installed_agent_has_its_packages():
    inner = stack("/v/site-packages/agent/main.py", "/usr/lib/python3.11/json/decoder.py")
    assert [frame.file for frame in own_frames([inner, stack("/app/agent.py")])] == ["/app/agent.py"]
    assert [frame.file for frame in own_frames([inner])] == ["/v/site-packages/agent/main.py"]


def test_each_exception_of_a_chain_or_a_group_has_its_frames():
    def parse():
        try:
            json.loads("Sure!")
        except ValueError as error:
            raise RuntimeError("no plan") from error

    def gather():
        try:
            parse()
        except RuntimeError as error:
            raise ExceptionGroup("tasks", [error]) from None

    with pytest.raises(ExceptionGroup) as caught:
        gather()
    frames = own_frames(["".join(traceback.format_exception(caught.value))])
    assert {frame.file for frame in frames} == {__file__}
    assert [(frame.code, frame.raised.partition(":")[0]) for frame in frames if frame.raised] == [
        ('raise ExceptionGroup("tasks", [error]) from None', "ExceptionGroup"),
        ('json.loads("Sure!")', "json.decoder.JSONDecodeError"),
        ('raise RuntimeError("no plan") from error', "RuntimeError"),
    ]


def test_a_stack_of_nodes_is_read_too():
    text = """TypeError: no
    at parse (/app/node_modules/zod/index.js:1:2)
    at plan (file:///app/agent.js:12:5)
    at async file:///app/main.js:3:1
    at process.processTicksAndRejections (node:internal/process/task_queues:95:5)"""
    assert [(frame.function, frame.line) for frame in own_frames([text])] == [("", 3), ("plan", 12)]


@pytest.mark.parametrize("parent", ["parse", "ask", "root"])
@pytest.mark.parametrize(
    "error",
    [
        BAD_JSON,
        Error(type="pydantic_core._pydantic_core.ValidationError", message="1 validation error for Plan"),
        Error(type="OutputParserException", message="Invalid json output"),
        Error(type="SyntaxError", message="Unexpected token 'S', \"Sure!\" is not valid JSON"),
    ],
)
def test_an_error_in_parsing_shows_the_last_reply_in_its_step_or_just_before(parent, error):
    trace = Trace()
    found = diagnosis(
        trace.call("early", at=0),
        trace.end("ask", at=1, to=2),
        trace.call("late", at=2 if parent == "parse" else 1, parent=parent),
        trace.end("parse", at=2, to=4, error=error),
        trace.end("root", to=4, error=error),
        early=said("Hello"),
        late=said("Sure! Here it is"),
    )
    assert (found.reply.span_id, found.reply.text) == (span_id("late"), "Sure! Here it is")


@pytest.mark.parametrize(
    ("payloads", "text"),
    [
        (said(""), ""),
        (Payloads(output='{"steps": "none"}'), '{"steps": "none"}'),
        (Payloads(output='[{"role": "assistant", "parts": [{"type": "tool_call", "arguments": "{a"}]}]'), "{a"),
        (Payloads(), None),
    ],
)
def test_a_reply_may_be_empty_plain_a_tool_call_or_not_recorded(payloads, text):
    trace = Trace()
    reply = diagnosis(trace.call("gpt"), trace.end("root", to=2, error=BAD_JSON), gpt=payloads).reply
    assert (reply and reply.text) == text


def test_an_error_in_parsing_is_known_through_the_exception_that_replaced_it():
    trace, told = Trace(), stack("/app/a.py").replace("KeyError", "json.decoder.JSONDecodeError") + stack("/app/a.py")
    events = trace.call("gpt"), trace.end("root", to=2, error=Error(type="KeyError"))
    assert diagnosis(*events, gpt=said("Sure!"), root=Payloads(traceback=told)).reply.text == "Sure!"
    assert diagnosis(*events, gpt=said("Sure!"), root=Payloads(traceback=stack("/app/a.py"))).reply is None


@pytest.mark.parametrize(
    "others",
    [
        lambda trace: [trace.call("gpt"), trace.end("fetch", at=1, kind="tool")],
        lambda trace: [trace.call("gpt"), trace.end("GET news", at=2, kind="http", parent="parse")],
        lambda trace: [trace.call("gpt", parent="beside"), trace.end("beside", to=3)],
    ],
)
def test_no_reply_is_shown_when_the_text_more_likely_came_from_elsewhere(others):
    trace = Trace()
    failed = trace.end("parse", at=2, to=4, error=BAD_JSON), trace.end("root", to=4, error=BAD_JSON)
    assert diagnosis(*others(trace), *failed, gpt=said("Sure!")).reply is None


@pytest.mark.parametrize("arguments", ['{"city":"Oslo"}', ""])
def test_the_arguments_are_those_of_the_innermost_tool(arguments):
    trace = Trace()
    found = diagnosis(
        trace.end("geocode", kind="tool", parent="weather", error="no"),
        trace.end("weather", kind="tool", error="no"),
        trace.end("root", error="no"),
        geocode=Payloads(input=arguments),
        weather=Payloads(input='{"day":"today"}'),
    )
    assert (found.tool, found.arguments) == ("geocode", arguments)


@pytest.mark.parametrize("parent", ["fetch", "write", "prepare"])
@pytest.mark.parametrize("source", ["plan", "history"])
def test_a_nested_step_does_not_stand_for_a_step_of_the_same_name(source, parent):
    trace, names = Trace(), ["fetch", "write", "post"]
    starts = {"prepare": 0, "fetch": 1, "write": 2}
    tree = tree_of(
        *(trace.end(name, at=at, error="no" if name == "write" else None) for name, at in starts.items()),
        trace.end("post", at=starts[parent], parent=parent),
        trace.end("root", to=3, error="no", context=RunContext(plan=names if source == "plan" else [])),
    )
    history = [PastStep("1", name, "step", "chronos", True, place) for place, name in enumerate(names)]
    found = diagnose(tree, Background(good_runs=history))
    assert (found.never_ran, found.expected_from, found.completed_steps) == (["post"], source, ["prepare", "fetch"])


def test_two_plans_may_each_have_a_step_of_one_name():
    trace = Trace()
    found = diagnosis(
        trace.end("post", parent="helper"),
        trace.end("check", at=1, parent="helper", error="no"),
        trace.end("helper", to=2, kind="agent", error="no", context=RunContext(plan=["post", "check"])),
        trace.end("root", to=2, error="no", context=RunContext(plan=["post"])),
    )
    assert [step.status for step in found.steps if step.name == "post"] == ["ok", "never_ran"]


def test_a_planned_step_may_lie_in_a_span_that_the_plan_does_not_name():
    trace = Trace()
    found = diagnosis(
        trace.end("fetch"),
        trace.end("write", at=1, parent="with retries", error="no"),
        trace.end("with retries", at=1, error="no"),
        trace.end("root", to=2, error="no", context=RunContext(plan=["fetch", "write", "post"])),
    )
    assert found.never_ran == ["post"]


def budgeted(root_usd, helper_usd):
    trace = Trace()
    return tree_of(
        trace.call("gpt#1", (10**7, 0)),
        trace.call("gpt#2", (10**7, 0), at=1, parent="helper"),
        trace.end("helper", at=1, kind="agent", context=RunContext(budget_usd=helper_usd)),
        trace.end("root", to=2, context=RunContext(budget_usd=root_usd)),
    )


def test_each_budget_that_was_exceeded_is_a_finding():
    found = diagnose(budgeted(2, 1))
    assert [(finding.kind, finding.summary) for finding in found.findings] == [
        ("over_budget", "It spent $3.00, over its budget of $2.00."),
        ("over_budget", "helper spent $1.50, over its budget of $1.00."),
    ]
    assert found.summary == "A run of chronos succeeded in 2 s, with an exceeded budget."
    assert diagnose(budgeted(3, 1.5)).findings == []


@pytest.mark.parametrize(
    ("estimate", "summary"),
    [
        (
            Decimal("0.5"),
            "It spent about $2.00, over its budget of $1.00. Of that, $0.50 is an estimate, for calls whose cost is "
            "unknown.",
        ),
        (None, "It spent at least $1.50, over its budget of $1.00."),
    ],
)
def test_a_budgets_finding_says_what_is_not_known(estimate, summary):
    tree = budgeted(1, None)
    known, other = tree.calls.values()
    calls = [known, replace(other, cost_usd=None, estimated_usd=estimate)]
    assert [finding.summary for finding in diagnose(Tree(tree.run, tree.spans.values(), calls)).findings] == [summary]
