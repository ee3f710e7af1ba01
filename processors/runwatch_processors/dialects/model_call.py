"""The model, parameters and usage of a span that is a model call."""

from runwatch._events import ModelCall, Usage
from runwatch._messages import Json, parsed
from runwatch._usage import tokens
from runwatch._wire import as_text
from runwatch_processors.dialects.genai import FIRST_TOKEN_S, PROVIDER_USAGE, USAGE, Dialect, counts_cache_apart
from runwatch_processors.dialects.span import OtelSpan

_REQUEST = "gen_ai.request."


def read_model_call(span: OtelSpan, dialect: Dialect, params: dict[str, Json]) -> ModelCall:
    """`params` are those that came wrapped up with the prompt."""
    for key, value in span.attributes.items():
        if key.startswith(_REQUEST) and key != "gen_ai.request.model":
            params[key.removeprefix(_REQUEST)] = value
    if isinstance(declared := parsed(span.take(dialect.params)), dict):
        params |= declared
    if (tools := span.take(dialect.tools)) is not None:
        params["tools"] = list(map(parsed, tools)) if isinstance(tools, list) else parsed(tools)
    first_token_s = span.get((FIRST_TOKEN_S,))
    is_time = isinstance(first_token_s, int | float) and 0 <= first_token_s < 1e6
    told = span.found.get(PROVIDER_USAGE)
    return ModelCall(
        model=span.text(dialect.model) or str(params.get("model") or ""),
        provider=span.text(dialect.provider),
        params=as_text(params) if params else None,
        usage=None if told else span.found.get(USAGE) or read_counts(span, dialect),
        provider_usage=told or None,
        service_tier=span.text(dialect.service_tier),
        first_token_ms=first_token_s * 1000.0 if is_time else None,
    )


def read_counts(span: OtelSpan, dialect: Dialect) -> Usage | None:
    prompt, reply = tokens(span.get(dialect.input_tokens)), tokens(span.get(dialect.output_tokens))
    if prompt is None and reply is None:
        return None
    usage = Usage(
        input_tokens=prompt,
        output_tokens=reply,
        cache_read_tokens=tokens(span.get(dialect.cache_read_tokens)) or 0,
        cache_write_tokens=tokens(span.get(dialect.cache_write_tokens)) or 0,
        cache_write_1h_tokens=tokens(span.get(dialect.cache_write_1h_tokens)) or 0,
        reasoning_tokens=tokens(span.get(dialect.reasoning_tokens)) or 0,
    )
    # A total that exceeds input and output by exactly the cache, or the reasoning, shows what they left out.
    if (excess := (tokens(span.get(dialect.total_tokens)) or 0) - (prompt or 0) - (reply or 0)) > 0:
        cached = usage.cache_read_tokens + usage.cache_write_tokens
        if excess in (cached, cached + usage.reasoning_tokens):
            counts_cache_apart(usage)
            excess -= cached
        if excess == usage.reasoning_tokens and reply is not None:
            usage.output_tokens = reply + excess
    return usage
