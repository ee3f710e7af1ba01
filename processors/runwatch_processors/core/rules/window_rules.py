"""The rules over a time window. Storage supplies the measurements, and this module decides, live or in a backtest.

An alert fires when its value is above the threshold. So that it does not flap, it is resolved only when the value has
stayed at or below the threshold for a whole window, or far below it for part of one.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct

from runwatch_processors.core import wording
from runwatch_processors.core.rows import Alert
from runwatch_processors.core.rules import lifecycle
from runwatch_processors.core.rules.absences import Expected
from runwatch_processors.core.rules.lifecycle import Finding
from runwatch_processors.core.rules.rule import Rule, group_of, subject_of

# Each pair is (share of the threshold, share of the window). An alert is resolved when, for either pair, its value has
# stayed at or below that level for that long.
_RECOVERIES = ((1, 1), (0.5, 0.25))


class Measure(Struct, kw_only=True):
    """The measurement of one group in one window.

    For `no_run`, the value is the seconds since the group's last success or, if it has had none, since its first run.
    """

    group: list[str]  # This holds the group's value for each key of the rule's `by`.
    value: float
    count: int  # This counts runs, or calls for a spend rule. For `no_run` it is 1 if the group has had a success.
    unpriced: int = 0
    estimated: int = 0  # This counts the unpriced calls for which `value` includes an estimate.
    step: int = 0  # This is the window's index, when several are measured at once.


class Cause(Struct, kw_only=True):
    """The commonest failed step and its error class, the costliest model, or the slowest run."""

    what: str = ""
    error_class: str = ""
    run_id: str = ""


class WindowJudge:
    def __init__(self, rule: Rule, began_us: int) -> None:
        """`began_us` is the time from which a job that has never run is considered absent."""
        self._rule = rule
        self._began_us = began_us
        self._expected = Expected(rule) if rule.when == "no_run" else None
        # For each firing alert, this holds when its value was last above each level of `_RECOVERIES`.
        self._last_over_us: dict[str, dict[float, int]] = {}

    def judge(
        self, measures: Iterable[Measure], alerts: dict[str, Alert], now_us: int, cause_of: Callable[[list[str]], Cause]
    ) -> list[Alert]:
        """Fire and resolve the rule's alerts, and return those that changed.

        `alerts` holds the latest alert for each subject, and is updated in place.
        """
        rule, changed = self._rule, []
        by_subject = {subject_of(rule.by, measure.group): measure for measure in measures}
        firing = {subject: alert for subject, alert in alerts.items() if alert.is_firing}
        self._add_never_ran(by_subject, firing, now_us)
        for subject, alert in firing.items():
            if self._has_passed(subject, by_subject.get(subject), now_us):
                changed.append(lifecycle.resolve(alert, now_us))
                self._last_over_us.pop(subject, None)
        for subject, measure in by_subject.items():
            if subject not in firing and self._is_above(measure):
                finding = self._finding(group_of(subject), measure, cause_of(measure.group))
                changed.append(lifecycle.fire(rule, subject, alerts.get(subject), finding, now_us))
                self._last_over_us[subject] = {level: now_us for level, _ in _RECOVERIES}
        alerts |= {alert.subject: alert for alert in changed}
        return changed

    def _add_never_ran(self, by_subject: dict[str, Measure], firing: dict[str, Alert], now_us: int) -> None:
        """Adjust `by_subject` so that each absent job has exactly one alert.

        A job that has run before is reported under its group. One that has never run is reported under the subject that
        `where` names, and that alert fires until a run succeeds.
        """
        for subject, members in self._expected.with_members({*by_subject, *firing}) if self._expected else ():
            if not members and subject not in firing:
                by_subject[subject] = Measure(group=[], value=(now_us - self._began_us) / 1e6, count=0)
            elif subject in firing:
                measures = [by_subject[member] for member in members if member in by_subject]
                if success := next(filter(self._has_succeeded, measures), None):
                    by_subject[subject] = success
                else:
                    for member in members:
                        by_subject.pop(member, None)

    def _is_above(self, measure: Measure) -> bool:
        rule = self._rule
        if rule.when == "no_run":
            return measure.value > rule.window_s
        return measure.value > rule.above and measure.count >= rule.min_runs

    def _has_succeeded(self, measure: Measure) -> bool:
        return measure.count > 0 and not self._is_above(measure)

    def _has_passed(self, subject: str, measure: Measure | None, now_us: int) -> bool:
        # A group that has been absent for long drops out of the measures, but its alert must keep firing.
        if self._expected:
            return not self._expected.includes(subject) if measure is None else self._has_succeeded(measure)
        rule, last_over_us = self._rule, self._last_over_us.setdefault(subject, {})
        for level, _ in _RECOVERIES:  # after a restart, the wait begins again
            if level not in last_over_us or (measure is not None and measure.value > level * rule.above):
                last_over_us[level] = now_us
        return any(now_us - last_over_us[level] >= share * rule.window_s * 1e6 for level, share in _RECOVERIES)

    def _finding(self, labels: dict[str, str], measure: Measure, cause: Cause) -> Finding:
        who = self._who(labels)
        agent, environment = labels.pop("agent", ""), labels.pop("environment", "")
        summary = self._sentence(who, measure, cause)
        return Finding(
            value=measure.value,
            summary=summary,
            agent=agent,
            environment=environment,
            labels=labels,
            run_id=cause.run_id,
        )

    def _who(self, group: dict[str, str]) -> str:
        told = {key: " or ".join(patterns) for key, patterns in self._rule.where.items()}
        for key, value in group.items():
            told[key] = value if value in self._rule.where.get(key, ()) else wording.name(value)
        agent, environment = told.pop("agent", "all agents"), told.pop("environment", "")
        labels = ", ".join(f"{key}={value}" for key, value in told.items())
        return agent + f" in {environment}" * bool(environment) + f" ({labels})" * bool(labels)

    def _sentence(self, who: str, measure: Measure, cause: Cause) -> str:
        rule, value, what = self._rule, measure.value, wording.name(cause.what)
        lately, run = f"in the last {wording.duration(rule.window_s)}", cause.run_id[:12]
        match rule.when:
            case "failure_rate":
                return (
                    f"{value:.0%} of {wording.count(measure.count, 'run')} of {who} failed {lately}, over "
                    f"{rule.above:.0%}, most often in {what or 'no one step'} ({cause.error_class})."
                )
            case "latency_p95":
                return (
                    f"The p95 of {wording.count(measure.count, 'run')} of {who} was {wording.duration(value)} "
                    f"{lately}, over {wording.duration(rule.above)}; the slowest was {run}."
                )
            case "no_run":
                last = f"; the latest run ended as {what}" if what not in ("", "ok") else ""
                return f"There has been no successful run of {who} for {wording.duration(value)}{last}."
        amount, limit = (
            (wording.dollars(value), wording.dollars(rule.above))
            if rule.when == "cost_usd"
            else (f"{value:,.0f} tokens", f"{rule.above:,.0f}")
        )
        left_out = wording.left_out(measure.unpriced, measure.estimated)
        return (
            f"Runs of {who} spent {amount} {lately}, over {limit}, with {left_out}; "
            f"the most went to {what or 'an unnamed model'} and to run {run}."
        )
