"""Measures the window rules in ClickHouse. The same query serves one live window or a backtest's thousands."""

from typing import Any, NamedTuple

from runwatch_processors.core.rules.rule import RUN_FIELDS, Rule
from runwatch_processors.core.rules.window_rules import Cause, Measure
from runwatch_sinks.clickhouse.connection import Connection

_SKEW_US = 60 * 10**6  # A live window includes events from an agent whose clock is up to this far ahead.
_NO_RUN_MEMORY_US = 30 * 86_400 * 10**6

_RUNS = """
    SELECT run_id, {group} AS grp, assumeNotNull(ended_us) AS t, started_us, status, failed_step, error_class
    FROM _runs FINAL WHERE last_us > {{from_us:Int64}} AND ended_us > {{from_us:Int64}} AND {filters}"""
# A call counts when it ends, whatever becomes of its run. `usd` and `tokens` mirror `Metered.spend_usd` and
# `Metered.spend_tokens`.
_CALLS = """
    SELECT
        s.run_id AS run_id, grp, assumeNotNull(s.ended_us) AS t, if(a.counted, a.model, s.model) AS model,
        if(a.counted, a.cost_usd, s.cost_usd) AS cost,
        ifNull(if(a.counted, a.estimated_usd, s.estimated_usd), 0) AS usd_estimate,
        ifNull(if(a.counted, a.estimated_tokens, s.estimated_tokens), 0) AS tokens_estimate,
        if({{is_backtest:Bool}}, NULL, if(a.counted, a.original_usd, s.original_usd)) AS before_repricing,
        least(ifNull(cost, usd_estimate), coalesce(before_repricing, cost, usd_estimate)) AS usd,
        greatest(
            ifNull(if(a.counted, a.input_tokens, s.input_tokens), 0)
                + ifNull(if(a.counted, a.output_tokens, s.output_tokens), 0),
            tokens_estimate
        ) AS tokens
    FROM _spans AS s FINAL
    INNER JOIN (
        SELECT run_id, {group} AS grp FROM _runs FINAL WHERE last_us > {{from_us:Int64}} AND {filters}
    ) AS r ON s.run_id = r.run_id
    LEFT JOIN (
        SELECT * FROM _amendments FINAL WHERE run_id IN (SELECT run_id FROM _runs WHERE last_us > {{from_us:Int64}})
    ) AS a ON s.run_id = a.run_id AND s.span_id = a.span_id
    WHERE s.kind IN ('llm', 'agent') AND s.ended_us > {{from_us:Int64}}
        AND (a.counted OR (s.kind = 'llm' AND a.span_id = ''))"""


class _Kind(NamedTuple):
    rows: str
    counted: str  # This SQL condition selects the rows that count.
    value: str
    cause: str  # a query over `in_window`


def _spend(amount: str) -> _Kind:
    def costliest(column: str) -> str:
        return f"(SELECT {column} FROM in_window GROUP BY {column} ORDER BY sum({amount}) DESC, {column} LIMIT 1)"

    cause = f"SELECT ifNull({costliest('model')}, '') AS what, ifNull({costliest('run_id')}, '') AS run_id"
    estimated = "countIf(cost IS NULL AND (usd_estimate > 0 OR tokens_estimate > 0)) AS estimated"
    return _Kind(_CALLS, "1", f"sum({amount}) AS value, countIf(cost IS NULL) AS unpriced, {estimated}", cause)


_KINDS = {
    "failure_rate": _Kind(
        _RUNS,
        "status IN ('ok', 'failed', 'lost')",
        "avg(status != 'ok') AS value",
        "SELECT failed_step AS what, error_class, argMax(in_window.run_id, t) AS run_id FROM in_window"
        " WHERE status != 'ok' GROUP BY what, error_class ORDER BY count() DESC, what LIMIT 1",
    ),
    "latency_p95": _Kind(
        _RUNS,
        "status IN ('ok', 'failed')",
        "quantileExactInclusive(0.95)(t - started_us) / 1e6 AS value",
        "SELECT run_id FROM in_window ORDER BY t - started_us DESC LIMIT 1",
    ),
    "cost_usd": _spend("usd"),
    "tokens": _spend("tokens"),
    "no_run": _Kind(_RUNS, "1", "", "SELECT status AS what, run_id FROM in_window ORDER BY t DESC LIMIT 1"),
}


class Ends(NamedTuple):
    """The moments at which windows end: `steps` of them, `step_us` apart."""

    first_us: int
    step_us: int = 1
    steps: int = 1

    def step_at(self, time_us: int) -> int:
        """Return the index of the first window that ends at or after `time_us`."""
        return max(-((self.first_us - time_us) // self.step_us), 0)

    def opening(self, rule: Rule) -> range:
        """Return the steps up to the one at which a whole window has passed, when a job that never ran is overdue."""
        return range(min(self.step_at(self.first_us + round(rule.window_s * 1e6) + 1) + 1, self.steps))


class Windows:
    def __init__(self, connection: Connection, *, is_backtest: bool = False) -> None:
        """A backtest counts imported history too."""
        self._connection = connection
        self._is_backtest = is_backtest

    def measure(self, rule: Rule, ends: Ends) -> list[Measure]:
        rows, parameters = self._rows(rule, ends.first_us)
        if rule.when == "no_run":
            return self._measure_absence(rule, rows, parameters, ends)
        # Each row is repeated for every window that contains it.
        first, skew_us = f"t - {ends.first_us}", 0 if self._is_backtest else _SKEW_US
        lowest = f"greatest(toInt64(ceil(({first} - {skew_us}) / {ends.step_us})), 0)"
        beyond = f"least(toInt64(ceil(({first} + {round(rule.window_s * 1e6)}) / {ends.step_us})), {ends.steps})"
        query = f"""
            SELECT step, grp AS `group`, count() AS count, {_KINDS[rule.when].value}
            FROM ({rows}) ARRAY JOIN range({lowest}, greatest({beyond}, {lowest})) AS step
            WHERE {_KINDS[rule.when].counted} GROUP BY step, grp"""
        return self._connection.select(Measure, query, **parameters)

    def cause(self, rule: Rule, group: list[str], end_us: int) -> Cause:
        rows, parameters = self._rows(rule, end_us)
        kind, latest_us = _KINDS[rule.when], end_us + (0 if self._is_backtest else _SKEW_US)
        in_window = (
            f"SELECT * FROM ({rows}) WHERE grp = {{group:Array(String)}} AND t <= {latest_us} AND {kind.counted}"
        )
        found = self._connection.select(
            Cause, f"WITH in_window AS ({in_window}) {kind.cause}", **parameters, group=group
        )
        return found[0] if found else Cause()

    def _measure_absence(self, rule: Rule, rows: str, parameters: dict[str, Any], ends: Ends) -> list[Measure]:
        """Measure a `no_run` rule.

        This needs only each group's first run, and its last success before each window end.
        """
        step = f"greatest(toInt64(ceil((t - {ends.first_us}) / {ends.step_us})), 0)" if self._is_backtest else "0"
        # A success dated in the future is left out, or it would suppress the alert until that date.
        query = f"""
            SELECT (grp, {step} AS step, min(started_us), maxIf(t, status = 'ok')) FROM ({rows})
            WHERE t <= {ends.first_us + (ends.steps - 1) * ends.step_us + _SKEW_US} GROUP BY grp, step"""
        news: dict[int, list[tuple[tuple[str, ...], int, int]]] = {}
        for group, at, first_us, success_us in self._connection.select_column(query, **parameters):
            news.setdefault(at, []).append((tuple(group), first_us, success_us))
        since_us: dict[tuple[str, ...], int] = {}
        succeeded: set[tuple[str, ...]] = set()
        measures: list[Measure] = []
        # After the opening steps, the result changes only when a run ends or becomes overdue.
        wait_us = round(rule.window_s * 1e6) + 1
        overdue = (ends.step_at((ok_us or first_us) + wait_us) for new in news.values() for _, first_us, ok_us in new)
        for at in sorted(at for at in {*ends.opening(rule), *news, *overdue} if at < ends.steps):
            for group, first_us, success_us in news.get(at, ()):
                since_us[group] = success_us or since_us.get(group, first_us)
                if success_us:
                    succeeded.add(group)
            end_us = ends.first_us + at * ends.step_us
            measures += (
                Measure(group=list(group), value=(end_us - time_us) / 1e6, count=int(group in succeeded), step=at)
                for group, time_us in since_us.items()
            )
        return measures

    def _rows(self, rule: Rule, end_us: int) -> tuple[str, dict[str, Any]]:
        memory_us = round(rule.window_s * 1e6) + (_NO_RUN_MEMORY_US if rule.when == "no_run" else 0)
        parameters: dict[str, Any] = {"from_us": end_us - memory_us, "is_backtest": self._is_backtest}

        def parameter(text: str) -> str:
            parameters[name := f"p{len(parameters)}"] = text
            return f"{{{name}:String}}"

        def column(key: str) -> str:
            return f"toString({key})" if key in RUN_FIELDS else f"labels[{parameter(key)}]"

        filters = ["NOT is_wrapper", "1" if self._is_backtest else "NOT imported"]
        for key, patterns in rule.where.items():
            filters.append(f"({' OR '.join(f'{column(key)} LIKE {parameter(_like(text))}' for text in patterns)})")
        group = f"CAST([{', '.join(map(column, rule.by))}] AS Array(String))"
        return _KINDS[rule.when].rows.format(group=group, filters=" AND ".join(filters)), parameters


def _like(pattern: str) -> str:
    return pattern.replace("\\", "\\\\").replace("%", "\\%").replace("_", "\\_").replace("*", "%")
