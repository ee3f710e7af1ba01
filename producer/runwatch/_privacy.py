"""What may leave the process."""

import os
import re
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from runwatch._events import End, SpanEvent
from runwatch._usage import estimate_usage

E = TypeVar("E", bound=SpanEvent)

# Attributes that say what a span is, and nothing of what went through it.
_DESCRIPTIVE = re.compile(
    r"(^runwatch\.label\.|^(service|deployment)\.|usage|(^|[._])(model|model[._]name|provider|provider\.name|system"
    r"|kind|type|operation\.name|operationId|(tool|toolCall|agent|entity)\.name|service_tier|method|server\.address"
    r"|stream|is_streaming|finish_reasons?|finishReason|(response|conversation|session|user|call)\.id)$)"
)


def tell_exec_to_keep_no_text() -> None:
    """`runwatch exec` records this program's standard error, and cannot apply this program's rules to it."""
    if signal_file := os.environ.get("_RUNWATCH_EXEC_PRIVATE"):
        with suppress(OSError):
            os.truncate(signal_file, 0)


def without_content(event: E) -> E:
    """The span's structure, times, outcome and numbers."""
    if event.llm is not None:
        estimate = None
        if isinstance(event, End):  # only the server can tell whether the usage is whole, so every call gets one
            ok = event.status == "ok" and event.error is None
            estimate = estimate_usage(event.input, event.llm.params, event.output, ok=ok)
        event = replace(event, llm=replace(event.llm, params=None, estimated_usage=estimate))
    event = replace(event, input=None, attributes=_descriptive(event.attributes))
    if event.kind == "http":
        event.name = event.name.partition("/")[0]  # a path may name a person or a document
    if (otel := event.otel) is not None:
        exceptions = [replace(e, attributes=_descriptive(e.attributes)) for e in otel.events if e.name == "exception"]
        event.otel = replace(otel, status_message="", resource=_descriptive(otel.resource), events=exceptions)
    if isinstance(event, End):
        event.output = None
        if event.error is not None:
            event.error = replace(event.error, message="", traceback="")
    return event


def _descriptive(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if type(value) in (int, float) or _DESCRIPTIVE.search(key)}
