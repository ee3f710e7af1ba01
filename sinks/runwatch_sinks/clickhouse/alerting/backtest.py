"""Finds the alerts that rules would have fired over stored history, with the same code that evaluates them live."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from runwatch_processors.core.rows import Alert
from runwatch_processors.core.rules import lifecycle
from runwatch_processors.core.rules.replay import replay_run
from runwatch_processors.core.rules.rule import Rule
from runwatch_processors.core.rules.window_rules import Measure, WindowJudge
from runwatch_processors.core.timers import Timeouts
from runwatch_sinks.clickhouse.alerting.windows import Ends, Windows
from runwatch_sinks.clickhouse.connection import Connection
from runwatch_sinks.clickhouse.writer import ClickHouseStore

MAX_SPANS = 1_000_000
_WINDOWS_AT_ONCE = 20_000
_STEPS_PER_WINDOW = 60
_RUNS_AT_ONCE = 500

# For each kind of rule, a run must meet this condition for the rule to fire. Other runs are not replayed.
_MAY_FIRE = {
    "run_lost": "status = 'lost'",
    "run_failed": "status = 'failed'",
    "run_partial": "status = 'partial'",
    "run_loop": "llm_calls + tool_calls > {above} AND run_id IN (SELECT run_id FROM _spans WHERE fingerprint != 0"
    " AND day >= {day} GROUP BY run_id, fingerprint HAVING count() > {above})",
    "run_cost_usd": "toFloat64(cost_usd) >= {above} OR unpriced_calls > 0",
    "run_tokens": "input_tokens + output_tokens > {above} OR unpriced_calls > 0",
    "step_stalled": "last_us - started_us > {above} * 1e6 OR silent",
    "run_budget": "run_id IN (SELECT run_id FROM _spans WHERE budget_usd IS NOT NULL AND day >= {day})",
}


class TooMuchHistory(Exception):
    pass


def backtest(
    connection: Connection, rules: Sequence[Rule], timeouts: Timeouts, from_us: int, to_us: int
) -> list[Alert]:
    """Return the alerts that would have fired in the period, oldest first, each in its state at the period's end."""
    changes = [*_of_runs(connection, [rule for rule in rules if not rule.is_windowed], timeouts, from_us)]
    for rule in rules:
        if rule.is_windowed:
            changes += _of_windows(Windows(connection, is_backtest=True), rule, from_us, to_us)
    alerts = {alert.alert_id: alert for alert in changes if from_us <= alert.fired_us <= to_us}
    for alert in alerts.values():
        if alert.is_firing and alert.expires_us is not None and alert.expires_us <= to_us:
            alerts[alert.alert_id] = lifecycle.resolve(alert, alert.expires_us)
    return sorted(alerts.values(), key=lambda alert: (alert.fired_us, alert.alert_id))


def unknown_labels(connection: Connection, rules: Sequence[Rule]) -> list[str]:
    """Return the label names that the rules use and that no stored run has."""
    query = "SELECT 1 FROM _runs WHERE mapContains(labels, {key:String}) LIMIT 1"
    keys = dict.fromkeys(key for rule in rules for key in rule.label_keys)
    return [key for key in keys if not connection.select_column(query, key=key)]


def _of_windows(windows: Windows, rule: Rule, from_us: int, to_us: int) -> Iterator[Alert]:
    step_us = max(round(rule.window_s * 1e6) // _STEPS_PER_WINDOW, 10**6)
    every_end = range(from_us + (to_us - from_us) % step_us, to_us + 1, step_us)
    judge, is_recovering = WindowJudge(rule, from_us), False
    latest: dict[str, Alert] = {}
    for first in range(0, len(every_end), _WINDOWS_AT_ONCE):
        some = every_end[first : first + _WINDOWS_AT_ONCE]
        ends = Ends(some[0], step_us, len(some))
        by_step: dict[int, list[Measure]] = {step: [] for step in ends.opening(rule)}
        for measure in windows.measure(rule, ends):
            by_step.setdefault(measure.step, []).append(measure)
        for step, end_us in enumerate(some):
            # A step with no measurements can only resolve a firing alert, so it is otherwise skipped.
            if is_recovering or step in by_step:
                cause_of = partial(windows.cause, rule, end_us=end_us)
                yield from judge.judge(by_step.get(step, ()), latest, end_us, cause_of)
                is_recovering = rule.when != "no_run" and any(alert.is_firing for alert in latest.values())


def _of_runs(connection: Connection, rules: Sequence[Rule], timeouts: Timeouts, from_us: int) -> Iterator[Alert]:
    day = from_us // (86_400 * 10**6) - 7  # The extra week takes in runs that began well before the period.
    may_fire = " OR ".join(f"({_MAY_FIRE[rule.when].format(above=rule.above, day=day)})" for rule in rules) or "0"
    runs = connection.select_column(
        f"SELECT (run_id, span_count) FROM _runs FINAL WHERE last_us >= {from_us} AND NOT is_wrapper"
        f" AND ({may_fire}) LIMIT {MAX_SPANS + 1}"
    )
    if sum(span_count for _, span_count in runs) > MAX_SPANS:
        raise TooMuchHistory(f"These rules would replay more than {MAX_SPANS:,} spans. Choose a shorter period.")
    for first in range(0, len(runs), _RUNS_AT_ONCE):
        run_ids = [run_id for run_id, _ in runs[first : first + _RUNS_AT_ONCE]]
        notes: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        for table in ("_logs", "_snapshots"):
            query = f"SELECT (run_id, time_us, span_id) FROM {table} WHERE run_id IN {{ids:Array(String)}}"
            for run_id, time_us, span_id in connection.select_column(query, ids=run_ids):
                notes[run_id].append((time_us, span_id))
        for run_id, stored in ClickHouseStore(connection).load(run_ids).items():
            if stored.row is not None:
                yield from replay_run(rules, stored.row, stored.spans, notes[run_id], timeouts)
