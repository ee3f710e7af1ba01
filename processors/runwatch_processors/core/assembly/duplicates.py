"""Which spans of a run describe the same call.

Two instrumentations often report one call. Spans of one kind are duplicates when:

1. one is inside the other, with nothing but plain steps between (for tools: with one name, from two sources);
2. they come from two sources, overlap in time, and have the same call id (local servers repeat ids); or
3. they come from two sources, one lasted through the other, and nothing that they report tells them apart.

One source does not report a call twice side by side, so its retries and its parallel calls all count, even if a
server gives them all one id. Each rule is a property of the spans and not of their order of arrival, and each span is
checked through an index, so that a span costs the same in a long run as in a short one.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from runwatch_processors.core.assembly.timeline import Timeline, lasts_through
from runwatch_processors.core.rows import Span

CALL_KINDS = ("llm", "tool")
_MAX_STEPS_BETWEEN = 8
_DATE = re.compile(r"-\d{4}-?\d\d-?\d\d$")  # a reply names the model more exactly than its request


class Duplicates:
    def __init__(self, spans: Mapping[str, Span]) -> None:
        self._spans = spans
        self._groups: dict[str, list[str]] = {}  # the members of a group share one list
        self.wrappers: set[str] = set()  # These spans have a duplicate inside them.
        self._waiting_for: defaultdict[str, list[str]] = defaultdict(list)
        self._timelines: defaultdict[tuple[str, str], Timeline] = defaultdict(Timeline)

    def group_of(self, span_id: str) -> list[str]:
        return self._groups.get(span_id) or [span_id]

    def add(self, span: Span) -> None:
        """Index a new span, or the end of an open one.

        Any group that changes contains this span, or a call that `waiting_for` returned for it.
        """
        for call_id in self._waiting_for.pop(span.span_id, ()):
            self._look_upward(self._spans[call_id])
        if span.kind not in CALL_KINDS:
            return
        self._look_upward(span)
        if span.ended_us is not None:
            self._look_alongside(span)

    def has_rival_source(self, call: Span) -> bool:
        """Whether another source has reported calls of this kind, with which this one may have been matched."""
        return any(kind == call.kind and source != call.source for kind, source in self._timelines)

    def waiting_for(self, span_id: str) -> list[str]:
        """The calls whose search for a wrapper stopped at this span, because it had not arrived or not ended."""
        return self._waiting_for.get(span_id, [])

    def _look_upward(self, call: Span) -> None:
        parent_id = call.parent_id
        for _ in range(_MAX_STEPS_BETWEEN):
            if not parent_id or parent_id == call.span_id:
                return
            parent = self._spans.get(parent_id)
            if parent is None or (parent.ended_us is None and parent.kind in ("step", "http")):
                self._waiting_for[parent_id].append(call.span_id)  # an open step may yet turn out to be a call
                return
            if parent.kind not in ("step", "http"):
                if _wraps(parent, call):
                    self.wrappers.add(parent_id)
                    self._join(parent, call)
                return
            parent_id = parent.parent_id

    def _look_alongside(self, call: Span) -> None:
        for (kind, source), timeline in self._timelines.items():
            if kind == call.kind and source != call.source:
                for other_id in timeline.overlapping(call):
                    if _look_alike(other := self._spans[other_id], call):
                        self._join(other, call)
        self._timelines[call.kind, call.source].add(call)

    def _join(self, one: Span, other: Span) -> None:
        small, large = sorted((self.group_of(one.span_id), self.group_of(other.span_id)), key=len)
        if small[0] != large[0]:
            large += small
            for span_id in (large[0], *small):
                self._groups[span_id] = large


def _wraps(outer: Span, inner: Span) -> bool:
    if outer.kind != inner.kind:
        return False
    return inner.kind == "llm" or (outer.name == inner.name and outer.source != inner.source)


def _look_alike(one: Span, other: Span) -> bool:
    if one.kind == "tool" and one.name != other.name:
        return False
    if one.call_id and other.call_id:
        return one.call_id == other.call_id
    if one.status != other.status or not (lasts_through(one, other) or lasts_through(other, one)):
        return False
    if one.kind == "llm" and one.status == "ok":
        if one.has_usage and other.has_usage:
            return (one.input_tokens, one.output_tokens) == (other.input_tokens, other.output_tokens)
        if not (one.model and other.model):
            return False
    return may_be_same_model(one, other)


def may_be_same_model(one: Span, other: Span) -> bool:
    first, second = (_DATE.sub("", span.model) for span in (one, other))
    return first.endswith(second) or second.endswith(first)
