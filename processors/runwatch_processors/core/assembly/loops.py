"""Detects a run that repeats one call, or a short cycle of calls, with the same inputs and results.

Calls that overlap in time are grouped into one "beat", so that a fan-out is not a repetition. Beats are compared in two
ways. In the exact comparison, every call has to be the same. In the loose one, the model's replies may differ as long
as one conversation keeps growing, but the tool calls have to be the same.
"""

from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from runwatch_processors.core.rows import Span

MAX_CYCLE_BEATS = 8
_CALLS_PER_BEAT = 3  # This assumed average sets how many calls the search looks back over.

_Beat = frozenset[object]


class Loop(Struct):
    times: int
    cycle: list[Span]


class Loops:
    def __init__(self) -> None:
        self._calls: list[Span] = []  # These are sorted by end time.
        self._seen: Counter[int] = Counter()

    def add(self, calls: Iterable[Span]) -> None:
        for call in calls:
            insort(self._calls, call, key=_order)
            self._seen[call.fingerprint] += 1

    def find(self, new_calls: Iterable[Span], above: float) -> Loop | None:
        """Return a loop of more than `above` repeats that involves the new calls, or None. `add` the calls first."""
        times = int(above) + 1
        suspects = [call for call in new_calls if call.fingerprint and self._seen[call.fingerprint] >= times]
        # A call that arrives late may complete a loop that ends after it.
        for call in sorted([*suspects, *self._calls[-1:]] if suspects else (), key=_order):
            end = bisect_right(self._calls, _order(call), key=_order)
            beats = _beats(self._calls[max(end - times * MAX_CYCLE_BEATS * _CALLS_PER_BEAT, 0) : end])
            if loop := _repeating(beats, list(map(_exactly, beats)), times) or _repeating(
                beats, _loosely(beats), times
            ):
                return loop
        return None


def _order(call: Span) -> tuple[int, str]:
    return call.ended_us or 0, call.span_id


def _beats(calls: list[Span]) -> list[list[Span]]:
    """Group calls that overlap in time into beats, and return the beats with the latest first."""
    beats: list[list[Span]] = []
    start_us = 0
    for call in reversed(calls):
        if beats and (call.ended_us or 0) > start_us:
            beats[-1].append(call)
            start_us = min(start_us, call.started_us)
        else:
            beats.append([call])
            start_us = call.started_us
    return beats


def _exactly(beat: list[Span]) -> _Beat:
    return frozenset(call.fingerprint or call.span_id for call in beat)


def _loosely(beats: list[list[Span]]) -> list[_Beat]:
    later_chars: dict[int, int] = {}
    read = []
    for beat in beats:
        marks: set[object] = set()
        for call in beat:
            goes_on = call.conversation and call.prompt_chars < later_chars.get(call.conversation, 2**63)
            marks.add(-call.conversation if goes_on else call.fingerprint or call.span_id)
            later_chars[call.conversation] = call.prompt_chars
        read.append(frozenset(marks))
    return read


def _repeating(beats: list[list[Span]], marks: list[_Beat], times: int) -> Loop | None:
    for length in range(1, MAX_CYCLE_BEATS + 1):
        same = next((n for n in range(len(marks) - length) if marks[n] != marks[n + length]), len(marks) - length)
        repeats = (same + length) // length
        # A conversation that only grows, with no repeated fingerprint, is not a loop.
        if repeats >= times and any(isinstance(mark, int) and mark > 0 for beat in marks[:length] for mark in beat):
            return Loop(repeats, [call for beat in reversed(beats[:length]) for call in beat])
    return None
