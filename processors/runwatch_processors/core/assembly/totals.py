"""The sums over a run's calls."""

from decimal import Decimal

from msgspec import Struct

from runwatch_processors.core.rows import Span


class Totals(Struct):
    """The sums over a set of calls. Each field is also a column of the run's row."""

    llm_calls: int = 0
    llm_errors: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: Decimal = Decimal(0)
    unpriced_calls: int = 0

    @property
    def known_cost(self) -> Decimal | None:
        return None if self.llm_calls and self.unpriced_calls == self.llm_calls else self.cost_usd

    def add(self, call: Span, times: int) -> None:
        failed = call.status == "failed"
        if call.kind == "tool":
            self.tool_calls += times
            self.tool_errors += times * failed
            return
        self.llm_calls += times
        self.llm_errors += times * failed
        self.input_tokens += times * (call.input_tokens or 0)
        self.output_tokens += times * (call.output_tokens or 0)
        self.cache_read_tokens += times * (call.cache_read_tokens or 0)
        self.cache_write_tokens += times * (call.cache_write_tokens or 0)
        if call.cost_usd is None:
            self.unpriced_calls += times
        else:
            self.cost_usd += times * call.cost_usd


class Spend(Struct):
    """What budgets and spend rules count: the known figures, and an estimate where a call has none."""

    usd: Decimal = Decimal(0)
    tokens: int = 0
    estimated_calls: int = 0

    def add(self, call: Span, times: int) -> None:
        self.usd += times * call.spend_usd
        self.tokens += times * call.spend_tokens
        self.estimated_calls += times * call.is_estimated
