"""The rules about one run.

They are evaluated each time the run's row is recomputed, so an alert can fire while the run is still spending.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import islice

from msgspec.structs import replace

from runwatch_processors.analysis.diagnosis.verdict import diagnose
from runwatch_processors.analysis.tree import Tree
from runwatch_processors.core import wording
from runwatch_processors.core.assembly.run import Run, RunChange
from runwatch_processors.core.rows import Alert, RunRow
from runwatch_processors.core.rules import lifecycle
from runwatch_processors.core.rules.lifecycle import Finding
from runwatch_processors.core.rules.rule import Rule

# Verdict alerts expire after this long. Otherwise a run that stays lost or failed would keep its alert firing for ever.
VERDICT_LASTS_US = 24 * 3600 * 10**6
_VERDICTS = {"run_lost": "lost", "run_failed": "failed", "run_partial": "partial"}

# For each rule's name, the spans that have just stalled (true) or shown activity (false).
StallNews = Mapping[str, Mapping[str, bool]]


def judge_run(rules: Sequence[Rule], run: Run, change: RunChange, stalls: StallNews, now_us: int) -> list[Alert]:
    """Evaluate the rules for a run and update `run.alerts`. Returns the alerts that fired or were resolved."""
    row, changed = change.after, []
    for rule in () if row.is_wrapper else rules:
        for subject, finding in _findings(rule, run, change, stalls.get(rule.name, {})) if rule.covers(row) else ():
            previous = run.alerts.get((rule.name, subject))
            if previous is None or not previous.is_firing:
                finding.run_id, finding.agent, finding.environment = row.run_id, row.agent, row.environment
                finding.labels = {key[:100]: value[:200] for key, value in islice(row.labels.items(), 50)}
                changed.append(lifecycle.fire(rule, subject, previous, finding, now_us))
                run.alerts[rule.name, subject] = changed[-1]
    has_moved = _has_moved(change)
    for key, alert in run.alerts.items():
        if alert.is_firing and _is_over(alert, run, row, stalls, trusts_status=has_moved or alert in changed):
            changed.append(lifecycle.resolve(_with_final_figure(alert, rules, run, row), now_us))
            run.alerts[key] = changed[-1]
    return changed


def _with_final_figure(alert: Alert, rules: Sequence[Rule], run: Run, row: RunRow) -> Alert:
    """Return the alert with the run's final spend, since a run goes on spending after its alert has fired."""
    rule = next((rule for rule in rules if rule.name == alert.rule), None)
    finding = _spending(rule, run, row, alert.subject.partition("/")[2]) if rule else None
    return alert if finding is None else replace(alert, value=finding.value, summary=finding.summary)


def has_returned(change: RunChange) -> bool:
    """Whether the run had a verdict and is now running again."""
    return change.before is not None and change.has_new_status and change.after.status == "running"


def _has_moved(change: RunChange) -> bool:
    """Whether the run's row has a new status or a later event.

    After a crash the stored alerts may be newer than the row, and a row that is merely replayed must not undo them.
    """
    return change.before is None or change.has_new_status or change.after.last_us > change.before.last_us


def _is_over(alert: Alert, run: Run, row: RunRow, stalls: StallNews, *, trusts_status: bool) -> bool:
    _, _, detail = alert.subject.partition("/")
    if detail in _VERDICTS.values():
        return trusts_status and row.status != detail
    has_ended = (trusts_status and (row.status != "running" or row.is_wrapper)) or _span_has_ended(run, detail)
    return has_ended or stalls.get(alert.rule, {}).get(detail) is False


def _span_has_ended(run: Run, span_id: str) -> bool:
    return span_id in run.spans and run.spans[span_id].status != "running"


def _may_fire(rule: Rule, run: Run, change: RunChange, subject: str) -> bool:
    """Whether a rule on a running total may fire.

    A total does not fall, so the rule fires once. It fires again only if the run was given up on and then turns out to
    be running.
    """
    if (previous := run.alerts.get((rule.name, subject))) is None:
        return True
    goes_on = change.after.status == "running" and not _span_has_ended(run, subject.partition("/")[2])
    return goes_on and not previous.is_firing and _has_moved(change)


def _findings(rule: Rule, run: Run, change: RunChange, stalls: Mapping[str, bool]) -> Iterator[tuple[str, Finding]]:
    """Yield the rule's findings, each with its subject.

    A subject is the run's id, followed by a slash and the verdict or span id if the finding is about one.
    """
    row = change.after
    if rule.when in _VERDICTS:
        subject = f"{row.run_id}/{row.status}"
        if row.status == _VERDICTS[rule.when] and (change.has_new_status or (rule.name, subject) not in run.alerts):
            yield subject, Finding(value=1, summary=_verdict(run, row), lasts_us=VERDICT_LASTS_US)
    elif rule.when == "step_stalled":
        for span_id in (span_id for span_id, is_stalled in stalls.items() if is_stalled and row.status == "running"):
            step, waited = wording.name(run.spans[span_id].name), wording.duration(rule.above)
            summary = f"{_a_run(row)} has been in {step} for over {waited} with no activity."
            yield f"{row.run_id}/{span_id}", Finding(value=rule.above, summary=summary)
    elif rule.when == "run_budget":
        for span_id in run.calls.over_budget():
            subject = f"{row.run_id}/{span_id}"
            if _may_fire(rule, run, change, subject) and (finding := _spending(rule, run, row, span_id)):
                yield subject, finding
    elif _may_fire(rule, run, change, row.run_id):
        finding = _loop(rule, run, change) if rule.when == "run_loop" else _spending(rule, run, row, "")
        if finding is not None:
            yield row.run_id, finding


def _loop(rule: Rule, run: Run, change: RunChange) -> Finding | None:
    row = change.after
    # If the run's agent or labels have only just arrived, the rule did not cover its earlier calls, so check them all.
    is_newly_covered = change.before is not None and not rule.covers(change.before)
    calls = run.calls.finished() if is_newly_covered or has_returned(change) else change.calls.finished
    if (loop := run.loops.find(calls, rule.above)) is None:
        return None
    what = wording.cycle([wording.name(call.name) for call in loop.cycle])
    spent = "an unknown cost" if row.cost_usd is None else wording.dollars(row.cost_usd)
    if row.unpriced_calls:
        spent += f", {wording.unpriced(row.unpriced_calls)}"
    summary = f"{_a_run(row)} has repeated {what} {loop.times} times with the same inputs and results ({spent} so far)."
    return Finding(value=loop.times, summary=summary)


def _spending(rule: Rule, run: Run, row: RunRow, span_id: str) -> Finding | None:
    """Return a finding if the rule is about spend and the run is over its limit, and otherwise None.

    `span_id` names the span whose budget a `run_budget` rule checks.
    """
    spend = run.calls.spend
    if rule.when == "run_budget" and (spent := run.calls.over_budget().get(span_id)) is not None:
        span = run.spans[span_id]
        is_root = not span.parent_id or (span.remote_parent and span.parent_id not in run.spans)
        whose = "its" if is_root else f"{wording.name(span.name)}'s"
        value, told = float(spent), f"spent {wording.dollars(spent)}"
        limit = f"{whose} budget of {wording.dollars(span.budget_usd or 0)}"
    elif rule.when == "run_cost_usd" and spend.usd > Decimal(str(rule.above)):
        value, told, limit = float(spend.usd), f"spent {wording.dollars(spend.usd)}", wording.dollars(rule.above)
    elif rule.when == "run_tokens" and spend.tokens > rule.above:
        value, told, limit = spend.tokens, f"used {spend.tokens:,} tokens", f"{rule.above:,.0f}"
    else:
        return None
    left_out = wording.left_out(row.unpriced_calls, spend.estimated_calls)
    return Finding(value=value, summary=f"{_a_run(row)} has {told}, over {limit}, {_mostly_on(run)}, with {left_out}.")


def _a_run(row: RunRow) -> str:
    return wording.defused(wording.a_run(row.agent, row.environment))


def _verdict(run: Run, row: RunRow) -> str:
    return wording.defused(diagnose(Tree(row, run.spans.values(), run.calls.counted())).summary)


def _mostly_on(run: Run) -> str:
    by_model: defaultdict[str, list[Decimal]] = defaultdict(lambda: [Decimal(0), Decimal(0)])
    for call in run.calls.finished():
        by_model[call.model][0] += call.spend_usd
        by_model[call.model][1] += call.spend_tokens
    model = max(by_model, key=by_model.__getitem__, default="")
    return f"mostly on {wording.name(model) or 'an unnamed model'}"
