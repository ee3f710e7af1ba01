"""OpenLIT, which follows the conventions but passes on Anthropic's input count as it is, without the cache."""

from runwatch._model.events import Kind
from runwatch_processors.ingest.dialects.genai import FIRST_TOKEN_S, GENAI, USAGE
from runwatch_processors.ingest.dialects.model_call import read_counts
from runwatch_processors.ingest.dialects.span import OtelSpan

_SDK_NAME = "telemetry.sdk.name"  # OpenLIT sets this on the span. Other libraries set it only on the resource.


def _dig(span: OtelSpan, kind: Kind) -> None:
    if kind != "llm" or span.attributes[_SDK_NAME] != "openlit":
        return
    if span.attributes.get("gen_ai.request.stream") is True:
        span.found[FIRST_TOKEN_S] = span.attributes.get("gen_ai.server.time_to_first_token")
    # If there is a total, `read_counts` detects the missing cache tokens by itself.
    is_apart = span.text(GENAI.provider) == "anthropic" and span.get(GENAI.total_tokens) is None
    if is_apart and (usage := read_counts(span, GENAI)) is not None and usage.input_tokens is not None:
        usage.input_tokens += usage.cache_read_tokens + usage.cache_write_tokens
        span.found[USAGE] = usage


OPENLIT = GENAI.also(markers=(_SDK_NAME,), dig=_dig)
