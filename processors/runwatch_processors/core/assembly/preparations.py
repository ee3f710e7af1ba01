"""Model spans that are not calls. Some libraries trace the building of a request as a model span of its own."""

from bisect import bisect_left
from collections import defaultdict

from runwatch_processors.core.assembly.duplicates import may_be_same_model
from runwatch_processors.core.rows import Span


class Preparations:
    """The set of model spans that only prepared a call.

    A span is in it if no model answered in the span, and the next sibling from the same library is the call itself.
    """

    def __init__(self) -> None:
        # The keys are parent id and source, and each list is sorted by start time.
        self._siblings: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)

    def __contains__(self, span: Span) -> bool:
        if not span.is_blank:
            return False
        siblings = self._siblings[span.parent_id, span.source]
        index = bisect_left(siblings, _order(span), key=_order) + 1
        return index < len(siblings) and not siblings[index].is_blank and may_be_same_model(span, siblings[index])

    def add(self, span: Span) -> list[str]:
        """Index a model span. Returns a list with the previous sibling's id, if that may now be judged differently."""
        if span.ended_us is None:
            return []
        siblings = self._siblings[span.parent_id, span.source]
        siblings.insert(index := bisect_left(siblings, _order(span), key=_order), span)
        return [siblings[index - 1].span_id] if index and siblings[index - 1].is_blank else []


def _order(span: Span) -> tuple[int, bool, str]:
    return span.started_us, not span.is_blank, span.span_id
