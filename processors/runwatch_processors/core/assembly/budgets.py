"""What has been spent beneath each span that has a budget of its own."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal

from runwatch_processors.core.rows import Span

_MAX_DEPTH = 256  # This limit also ends the walk if parents form a cycle.


class Budgets:
    """Adds each call's cost to its ancestors. If a parent is missing, the cost is held until that parent arrives."""

    def __init__(self, spans: Mapping[str, Span]) -> None:
        self._spans = spans
        self._spent: dict[str, Decimal] = {}
        self._waiting: defaultdict[str, Decimal] = defaultdict(Decimal)
        # This holds the amount spent, by the id of each span that is over its budget.
        self.exceeded: dict[str, Decimal] = {}

    def arrived(self, span: Span) -> None:
        if span.span_id in self._waiting:
            self.spend(span.span_id, self._waiting.pop(span.span_id))

    def spend(self, span_id: str, cost: Decimal) -> None:
        for _ in range(_MAX_DEPTH):
            if (span := self._spans.get(span_id)) is None:
                self._waiting[span_id] += cost
                return
            if span.budget_usd is not None:
                spent = self._spent[span_id] = self._spent.get(span_id, 0) + cost
                if spent > Decimal(str(span.budget_usd)):
                    self.exceeded[span_id] = spent
                else:  # an estimate or a duplicate's figure has been corrected
                    self.exceeded.pop(span_id, None)
            if not (span_id := span.parent_id):
                return
