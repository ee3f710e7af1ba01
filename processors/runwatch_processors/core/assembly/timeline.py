"""Finding the spans that overlap in time."""

from bisect import bisect_left, insort

from runwatch_processors.core.rows import Span


class Timeline:
    """An index of finished spans, sorted by start time."""

    def __init__(self) -> None:
        self._calls: list[tuple[int, int, str]] = []
        self._longest_us = 0

    def add(self, call: Span) -> None:
        ended_us = call.ended_us or call.started_us
        insort(self._calls, (call.started_us, ended_us, call.span_id))
        self._longest_us = max(self._longest_us, ended_us - call.started_us)

    def overlapping(self, call: Span) -> list[str]:
        first = bisect_left(self._calls, (call.started_us - self._longest_us,))
        last = bisect_left(self._calls, ((call.ended_us or call.started_us) + 1,))
        return [span_id for _, ended_us, span_id in self._calls[first:last] if ended_us >= call.started_us]


def lasts_through(outer: Span, inner: Span) -> bool:
    return outer.started_us <= inner.started_us and (inner.ended_us or 0) <= (outer.ended_us or 0)
