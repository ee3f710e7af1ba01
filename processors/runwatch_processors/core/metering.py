"""What a model call used and cost, as the columns of its span."""

import re
from decimal import Decimal

import msgspec

from runwatch._events import ModelCall, Usage
from runwatch._messages import first, parsed
from runwatch._wire import as_text
from runwatch_processors.core.error_classes import REFUSALS
from runwatch_processors.core.pricing import PriceBook
from runwatch_processors.core.rows import Span

_FINISH_REASON = re.compile(r'"finish_reason": ?"(\w+)"')
_FINISH_ATTRIBUTES = ("gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason")
_OUT_OF_TOKENS = re.compile(r"length|max_(output_)?tokens", re.IGNORECASE)


def add_model_call(span: Span, call: ModelCall, prices: PriceBook) -> None:
    span.provider, span.model = call.provider, call.model
    span.params, span.first_token_ms = as_text(call.params), call.first_token_ms
    span.reply_is_cut = _is_cut(span, call)
    if call.usage is None or (call.usage.input_tokens is None and call.usage.output_tokens is None):
        if span.error_class in REFUSALS:  # known to be free, unlike a call that timed out halfway
            span.cost_usd, span.cost_status = Decimal(0), "priced"
        return
    usage = _with_parts_included(call.usage)
    span.input_tokens, span.output_tokens = usage.input_tokens, usage.output_tokens
    span.cache_read_tokens, span.cache_write_tokens = usage.cache_read_tokens, usage.cache_write_tokens
    span.reasoning_tokens = usage.reasoning_tokens
    rates = prices.rates(span.provider, span.model, call.service_tier, span.started_us)
    if rates is None:
        span.cost_status = "no_price"
    elif (cost := rates.cost(usage)) is not None:
        span.cost_usd, span.cost_status = cost, "priced"


def _is_cut(span: Span, call: ModelCall) -> bool:
    """By the reason that the model gave for stopping or, if it gave none, by its using all that it was allowed."""
    reasons = _FINISH_REASON.findall(span.output)
    reasons += filter(None, map(span.attributes.get, _FINISH_ATTRIBUTES))
    if reasons or not span.params or call.usage is None:
        return any(map(_OUT_OF_TOKENS.search, reasons))
    allowed = first(parsed(call.params), "max_tokens", "max_completion_tokens", "max_output_tokens")
    return allowed is not None and allowed == call.usage.output_tokens


def _with_parts_included(usage: Usage) -> Usage:
    """A total that is smaller than its parts must have left them out."""
    if not (
        usage.cache_read_tokens or usage.cache_write_tokens or usage.cache_write_1h_tokens or usage.reasoning_tokens
    ):
        return usage
    usage = msgspec.structs.replace(
        usage, cache_write_tokens=max(usage.cache_write_tokens, usage.cache_write_1h_tokens)
    )
    cached = usage.cache_read_tokens + usage.cache_write_tokens
    if usage.input_tokens is not None and usage.input_tokens < cached:
        usage.input_tokens += cached
    if usage.output_tokens is not None and usage.output_tokens < usage.reasoning_tokens:
        usage.output_tokens += usage.reasoning_tokens
    return usage
