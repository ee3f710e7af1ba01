"""Model spans that are not calls. Some libraries trace the building of a request as a model span of its own."""

from bisect import bisect_left
from collections import defaultdict

from runwatch_processors.core.assembly.duplicates import may_be_same_model
from runwatch_processors.core.rows import Span


class Preparations:
    """A span in which no model answered prepares a call, if its library's very next span beside it is that call."""

    def __init__(self) -> None:
        self._siblings: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)  # by parent and source, in order

    def __contains__(self, span: Span) -> bool:
        if not span.is_blank:
            return False
        siblings = self._siblings[span.parent_id, span.source]
        index = bisect_left(siblings, _order(span), key=_order) + 1
        return index < len(siblings) and not siblings[index].is_blank and may_be_same_model(span, siblings[index])

    def add(self, span: Span) -> list[str]:
        """Take a model span. Returns the id of the span before it, if that one may now be judged differently."""
        if span.ended_us is None:
            return []
        siblings = self._siblings[span.parent_id, span.source]
        siblings.insert(index := bisect_left(siblings, _order(span), key=_order), span)
        return [siblings[index - 1].span_id] if index and siblings[index - 1].is_blank else []


def _order(span: Span) -> tuple[int, bool, str]:
    return span.started_us, not span.is_blank, span.span_id
