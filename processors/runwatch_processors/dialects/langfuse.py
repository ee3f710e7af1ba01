"""The Langfuse SDK."""

from contextlib import suppress
from datetime import datetime

from runwatch._events import Kind, Usage
from runwatch._messages import Json, first, parsed
from runwatch._usage import tokens
from runwatch_processors.dialects.genai import FIRST_TOKEN_S, GENAI, PROVIDER_USAGE, USAGE, kind_by
from runwatch_processors.dialects.span import OtelSpan

_PREFIX = "langfuse.observation."
_TYPE = f"{_PREFIX}type"


def _dig(span: OtelSpan, kind: Kind) -> None:
    if span.attributes.get(f"{_PREFIX}level") == "ERROR":
        span.failed, span.status_message = True, span.status_message or span.text([f"{_PREFIX}status_message"])
    if kind == "llm":
        details = parsed(span.attributes.get(f"{_PREFIX}usage_details"))
        if first(details, "input", "output") is None:
            span.found[PROVIDER_USAGE] = details
        else:
            span.found[USAGE] = _from_buckets(details)
        _separate_tools(span)
        # Its metadata values are JSON, quotes and all.
        span.found["gen_ai.provider.name"] = span.text([f"{_PREFIX}metadata.ls_provider"]).strip('"') or None
        with suppress(ValueError, OverflowError):
            first_token = datetime.fromisoformat(span.text([f"{_PREFIX}completion_start_time"]).strip('"'))
            if first_token.tzinfo is not None:
                span.found[FIRST_TOKEN_S] = first_token.timestamp() - span.started_us / 1e6


def _separate_tools(span: OtelSpan) -> None:
    """Under LangChain, the definitions of tools come as messages from tools."""

    def is_definition(message: Json) -> bool:
        content = first(message, "content")
        return first(message, "role") == "tool" and first(content, "function", "input_schema") is not None

    if isinstance(messages := parsed(span.attributes.get(f"{_PREFIX}input")), list) and any(
        map(is_definition, messages)
    ):
        span.found["gen_ai.tool.definitions"] = [message["content"] for message in messages if is_definition(message)]
        span.attributes[f"{_PREFIX}input"] = [message for message in messages if not is_definition(message)]


def _from_buckets(details: dict[str, Json]) -> Usage:
    """Buckets that do not overlap: `input`, `input_cache_read` and so on."""

    def total(*words: str) -> int:
        return sum(tokens(count) or 0 for name, count in details.items() if any(word in name for word in words))

    return Usage(
        input_tokens=total("input") if "input" in details else None,
        output_tokens=total("output") if "output" in details else None,
        cache_read_tokens=total("cache_read", "cached"),
        cache_write_tokens=total("cache_creation", "cache_write"),
        reasoning_tokens=total("reasoning"),
    )


LANGFUSE = GENAI.also(
    marker=_TYPE,
    kind=kind_by(_TYPE, generation="llm", embedding="llm", tool="tool", agent="agent"),
    dig=_dig,
    session_id=("langfuse.session.id",),
    user_id=("langfuse.user.id",),
    input=(f"{_PREFIX}input",),
    output=(f"{_PREFIX}output",),
    prompt=(f"{_PREFIX}input",),
    reply=(f"{_PREFIX}output",),
    model=(f"{_PREFIX}model.name",),
    params=(f"{_PREFIX}model.parameters",),
)
