"""`runwatch reprice`, with events still arriving."""

import threading
import time
from decimal import Decimal

import pytest

from runwatch._model.events import RunContext
from tests.support.builders import T0_S, Trace
from tests.support.deployments import Embedded, OnKafka
from tests.support.processes import eventually

RULES = "rules: [{name: spend, when: cost_usd, above: 5, window: 1h}, {name: dear, when: run_cost_usd, above: 5}]\n"
PRICES = """prices:
  gpt-4o: {input: 10, output: 10, from: 2026-01-01}
  my-finetune: {input: 1, output: 1}
"""
MILLION = (1_000_000, 0)


@pytest.fixture(params=["embedded", "on_kafka"])
def deployment(request, tmp_path):
    (config := tmp_path / "runwatch.yaml").write_text(RULES)
    env = {"RUNWATCH_CONFIG": config, "RUNWATCH_IDLE_AFTER_SECONDS": 600}
    servers = map(request.getfixturevalue, ("kafka", "clickhouse"))
    with Embedded(tmp_path, **env) if request.param == "embedded" else OnKafka(tmp_path, *servers, **env) as started:
        started.config = config
        yield started


def test_repricing_corrects_runs_views_and_pages_wakes_nobody_and_can_be_repeated(deployment):
    now = time.time() - T0_S
    old, ended, going_on = Trace("old"), Trace("ended"), Trace("going on")
    budget = RunContext(budget_usd=5)
    deployment.store(
        *(old.call("chat", MILLION, "gpt-4o", at=now - 100 * 86_400), old.end("root", at=now - 100 * 86_400)),
        ended.call("library", MILLION, "gpt-4o", at=now - 5, to=now - 2, source="library"),
        ended.call("wire", MILLION, "gpt-4o", at=now - 4, parent="library", input="the prompt"),
        *(
            ended.call("mine", MILLION, "my-finetune", at=now - 2),
            ended.end("root", at=now - 6, to=now, context=budget),
        ),
        *(going_on.start("root", at=now, context=budget), going_on.call("chat", MILLION, "gpt-4o", at=now)),
    )
    deployment.config.write_text(RULES + PRICES)
    stale = deployment.command("reprice", "--config", deployment.config)
    assert (stale.returncode, "has other prices" in stale.stderr) == (1, True)
    deployment.stop()
    deployment.start()

    dry = deployment.command("reprice", "--since", "90d", "--dry-run", RUNWATCH_CONFIG=deployment.config)
    assert [line.split() for line in dry.stdout.splitlines()[2:]] == [
        ["gpt-4o", "2", "$5.00", "$20.00"],
        ["my-finetune", "1", "unknown", "$1.00"],
        ["all", "3", "≥", "$5.00", "$21.00"],
        ["Would", "reprice", "3", "calls", "in", "2", "runs.", "Nothing", "was", "changed."],
    ], dry.stderr
    deployment.run(ended.id, cost_usd=Decimal("2.5"), unpriced_calls=1)

    sent, is_done = [], threading.Event()

    def go_on():
        while not is_done.wait(0.05):
            deployment.send(going_on.call(f"more#{len(sent)}", (1, 0), "gpt-4o", at=now + 1))
            sent.append(Decimal("0.00001"))

    (sender := threading.Thread(target=go_on)).start()
    try:
        real = deployment.command("reprice", "--since", "90d")
    finally:
        is_done.set()
        sender.join()
    assert real.stdout.splitlines() == [*dry.stdout.splitlines()[:-1], "Repriced 3 calls in 2 runs."], real.stderr

    deployment.send(ended.log("a late event makes the run be concluded again", at=now))
    for trace, cost in ((old, Decimal("2.5")), (ended, 11), (going_on, 10 + sum(sent))):
        deployment.run(trace.id, cost_usd=cost, unpriced_calls=0)
        assert sum(call["cost_usd"] for call in deployment.rows("llm_calls", trace.id)) == cost
        assert deployment.read(f"/api/runs/{trace.id}")["spans"][0]["cost_usd"] == cost
    assert "$11.00" in deployment.get(f"/runs/{ended.id}").text
    assert {call["input"] for call in deployment.rows("llm_calls", ended.id)} == {"the prompt", ""}
    assert deployment.command("reprice", "--since", "90d").stdout.startswith("No cost differs")
    assert deployment.metric("runwatch_llm_cost_usd_total") == pytest.approx(float(sum(sent)))

    # New spend alerts as ever, and by then the rules have had their chance to fire on the corrected costs.
    deployment.send(Trace("spender").call("chat", MILLION, "gpt-4o", at=time.time() - T0_S - 1))
    eventually(lambda: deployment.sql("SELECT 1 FROM alerts WHERE rule = 'spend'"))
    assert {alert["agent"] for alert in deployment.sql("SELECT agent FROM alerts")} == {"unknown"}
