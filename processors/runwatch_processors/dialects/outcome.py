"""How a span ended."""

from runwatch._events import Error, Outcome
from runwatch._usage import tokens
from runwatch._wire import as_text
from runwatch_processors.dialects.genai import Dialect
from runwatch_processors.dialects.span import OtelSpan

_CANCELLATIONS = frozenset({"CancelledError", "KeyboardInterrupt", "AbortError"})
# Exceptions by which a generator closes, or a graph pauses or hands over.
_CONTROL_FLOW = frozenset({"GeneratorExit", "GraphInterrupt", "ParentCommand", "CallDeferred", "ApprovalRequired"})


def read_outcome(span: OtelSpan, dialect: Dialect) -> tuple[Outcome, Error | None]:
    if not (span.failed or span.events or "error.type" in span.attributes):
        return "ok", None
    thrown = next((event for event in reversed(span.events) if event.name == "exception"), None)
    exception = thrown.attributes if thrown else {}
    failed = span.failed
    if failed is None:
        failed = "error.type" in span.attributes or as_text(exception.get("exception.escaped")).lower() == "true"
    if not (failed or (thrown and dialect.exceptions_fail)):
        return "ok", None
    error_type = as_text(exception.get("exception.type") or span.attributes.get("error.type"))
    short_type = error_type.rpartition(".")[2]
    if short_type in _CONTROL_FLOW:
        return "ok", None
    span.events = [event for event in span.events if event is not thrown]
    status = tokens(span.get(("http.response.status_code", "http.status_code"))) or tokens(error_type) or 0
    return "cancelled" if short_type in _CANCELLATIONS else "failed", Error(
        type=error_type,
        message=as_text(exception.get("exception.message")) or span.status_message,
        traceback=as_text(exception.get("exception.stacktrace")),
        http_status=status if 400 <= status < 600 else None,
    )
