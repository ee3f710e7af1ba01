"""Model spans that are not calls. Some libraries trace the building of a request as a model span of its own."""

from collections import defaultdict

from runwatch_processors.core.rows import Span

_Siblings = tuple[str, str]  # a parent's id and a source


class Preparations:
    """A span in which no model answered prepares a call, if its library then makes a real one beside it."""

    def __init__(self) -> None:
        self._last_call_us: dict[_Siblings, int] = {}
        self._undecided: defaultdict[_Siblings, list[Span]] = defaultdict(list)

    def __contains__(self, span: Span) -> bool:
        return span.is_blank and span.started_us <= self._last_call_us.get((span.parent_id, span.source), -1)

    def add(self, span: Span) -> list[str]:
        """Take a model span. Returns the ids of the earlier spans that have turned out to prepare it."""
        siblings = span.parent_id, span.source
        if span.is_blank and span not in self:
            self._undecided[siblings].append(span)
        if span.is_blank or span.ended_us is None:
            return []
        self._last_call_us[siblings] = max(self._last_call_us.get(siblings, 0), span.started_us)
        undecided = self._undecided.pop(siblings, [])
        if later := [blank for blank in undecided if blank not in self]:
            self._undecided[siblings] = later
        return [blank.span_id for blank in undecided if blank in self]
