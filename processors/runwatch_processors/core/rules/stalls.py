"""Which open steps have had no activity beneath them for too long, by the stream's clock."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from runwatch_processors.core.assembly.run import Run, RunChange
from runwatch_processors.core.rules.rule import Rule
from runwatch_processors.core.rules.run_rules import StallNews, has_returned
from runwatch_processors.core.timers import TimerQueue

# A run, one of its open spans, and a rule's name. With neither span nor rule: a run that has yet to be looked at.
StallKey = tuple[str, str, str]


class Stalls:
    """For the runs of one partition."""

    def __init__(self, rules: Sequence[Rule], timers: TimerQueue[StallKey]) -> None:
        self.timers = timers
        self._rules = [rule for rule in rules if rule.when == "step_stalled"]

    def take_over(self, run_id: str) -> None:
        if self._rules:
            self.timers.watch((run_id, "", ""), 0)

    def note(self, change: RunChange) -> None:
        """Timers that ran out while a run was lost are gone."""
        if has_returned(change):
            self.take_over(change.after.run_id)

    def trusted(self, run: Run, due: list[StallKey]) -> list[StallKey]:
        """Ask before the run hears the batch. A replayed tick is no evidence, so its timers stay due for a new one."""
        return due if self.timers.tick_position > run.revision else []

    def news(self, run: Run, active_ids: Iterable[str], due: Iterable[StallKey]) -> StallNews:
        """`active_ids` are the spans that events have just named, and `due` the run's timers that have run out."""
        news: defaultdict[str, dict[str, bool]] = defaultdict(dict)
        if not self._rules:
            return news
        for key in due:
            self.timers.forget(key)
            _, span_id, rule_name = key
            if not span_id:
                self._restart(run, [span.span_id for span in run.open_spans()])
            elif _is_innermost_open(run, span_id):  # its parents are as idle as it is, and it is the one to name
                news[rule_name][span_id] = True
        active = list(_with_ancestors(run, active_ids))
        self._restart(run, active)
        for rule in self._rules:
            news[rule.name] |= dict.fromkeys(active, False)
        return news

    def _restart(self, run: Run, span_ids: list[str]) -> None:
        for rule in self._rules:
            for span_id in span_ids:
                if run.spans[span_id].status == "running":
                    self.timers.watch((run.run_id, span_id, rule.name), rule.above)
                else:
                    self.timers.forget((run.run_id, span_id, rule.name))


def _is_innermost_open(run: Run, span_id: str) -> bool:
    open_spans = run.open_spans()
    return any(span.span_id == span_id for span in open_spans) and all(span.parent_id != span_id for span in open_spans)


def _with_ancestors(run: Run, span_ids: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for span_id in span_ids:
        while span_id in run.spans and span_id not in seen:
            seen.add(span_id)
            yield span_id
            span_id = run.spans[span_id].parent_id
