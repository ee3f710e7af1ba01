"""Usage, costs and labels, from the wire to SQL."""

import json
from decimal import Decimal

from runwatch._model.events import ModelCall
from tests.core.test_dialect_usage_and_labels import CLAUDE_CODE, COUNTS, langfuse
from tests.core.test_provider_usage import CHAT, NOVEMBER_S, PRICED, PROMPT, REPLY
from tests.support import otlp
from tests.support.builders import Trace, as_lines


def costs(deployment, trace):
    return {
        row["name"]: (row["input_tokens"], row["output_tokens"], row["cost_status"], _dollars(row["cost_usd"]))
        for row in deployment.rows("llm_calls", trace.id)
    }


def _dollars(cost):
    return None if cost is None else Decimal(str(cost))


def test_every_providers_usage_is_priced_or_the_run_says_that_it_is_not(deployment):
    calls = {name: ModelCall(model=model, provider_usage=told) for name, (model, told, *_) in PRICED.items()}
    expected = {name: (prompt, reply, "priced", Decimal(cost)) for name, (*_, prompt, reply, cost) in PRICED.items()}
    calls |= {
        "openrouter": ModelCall(model="openai/gpt-4o", provider_usage=CHAT | {"cost": 0.25}),
        "native": ModelCall(model="mine", cost_usd=0.5),
        "interpreter": ModelCall(model="gpt-4o", provider_usage=CHAT, tool_uses={"code_interpreter_call": 1}),
        "stream": ModelCall(model="gpt-4o"),
    }
    expected |= {
        "openrouter": (1000, 100, "reported", Decimal("0.25")),
        "native": (None, None, "reported", Decimal("0.5")),
        "interpreter": (1000, 100, "no_price", None),
        "stream": (None, None, "no_usage", None),
    }
    trace = Trace()
    events = [trace.end(name, at=NOVEMBER_S, kind="llm", llm=call) for name, call in calls.items()]
    events[-1].input, events[-1].output = PROMPT, REPLY
    assert deployment.post("/v1/events", as_lines([*events, trace.end("root", at=NOVEMBER_S)])).status_code == 200

    run = deployment.run(trace.id, status="ok", llm_calls=len(calls), unpriced_calls=2)
    assert costs(deployment, trace) == expected
    estimates = {row["name"]: _dollars(row["estimated_usd"]) for row in deployment.rows("llm_calls", trace.id)}
    assert estimates == dict.fromkeys(calls) | {"interpreter": Decimal("0.0035"), "stream": Decimal("0.0035")}
    assert _dollars(run["cost_usd"]) == sum(cost or 0 for *_, cost in expected.values())


def test_libraries_usage_tools_and_labels_reach_the_views(deployment):
    trace = Trace()
    about = {
        "langfuse.environment": "staging",
        "langfuse.release": "1.2",
        "langfuse.trace.tags": '["beta"]',
        "langfuse.trace.metadata.team": '"maps"',
    }
    used = {"input_tokens": 12, "output_tokens": 200, "cache_read_tokens": 15_000, "cache_creation_tokens": 7000}
    tool = {
        "gen_ai.operation.name": "execute_tool",
        "gcp.vertex.agent.tool_call_args": '{"city": "Oslo"}',
        "gcp.vertex.agent.tool_response": '{"sky": "grey"}',
    }
    request = otlp.request(
        otlp.span(trace, "root", about),
        otlp.span(trace, "claude_code.llm_request", CLAUDE_CODE | used),
        otlp.span(trace, "generation", langfuse("mine", cost_details=json.dumps({"total": 0.3}))),
        otlp.span(trace, "weather", tool),
    )
    assert deployment.post("/v1/traces", request.SerializeToString(), content_type=otlp.PROTOBUF).status_code == 200

    run = deployment.run(trace.id, status="ok", agent="desk", environment="staging", version="1.2", unpriced_calls=0)
    assert run["labels"] == {"tag.beta": "true", "team": "maps"}
    assert costs(deployment, trace) == {
        "claude_code.llm_request": (22_012, 200, "priced", Decimal("0.011262")),
        "generation": (None, None, "reported", Decimal("0.3")),
    }
    [call] = deployment.rows("tool_calls", trace.id)
    assert (call["input"], call["output"]) == ('{"city": "Oslo"}', '{"sky": "grey"}')


def test_a_hosted_agents_usage_is_counted(deployment):
    trace = Trace()
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.request.model": "gpt-4o"} | COUNTS
    request = otlp.request(otlp.span(trace, "root", agent))
    assert deployment.post("/v1/traces", request.SerializeToString(), content_type=otlp.PROTOBUF).status_code == 200

    run = deployment.run(trace.id, status="ok", input_tokens=1000, output_tokens=100, unpriced_calls=0)
    assert _dollars(run["cost_usd"]) == Decimal("0.0035")
