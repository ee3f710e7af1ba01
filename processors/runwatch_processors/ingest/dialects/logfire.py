"""Logfire, which follows the conventions but also sends starts and log records in the shape of spans."""

from runwatch._model.events import Log
from runwatch_processors.ingest.dialects.span import OtelSpan, level_name

_MAX_NAME_CHARS = 200


def reinterpret(span: OtelSpan) -> Log | None:
    """Rewrite a pending span, in place, as the start of the span that it announces.

    Returns a Log if the span is really a log record, and otherwise None.
    """
    span_type = span.attributes["logfire.span_type"]
    if "{" in span.name:  # The name is a template, and the message is that template filled in.
        span.name = span.text(["logfire.msg"])[:_MAX_NAME_CHARS] or span.name
    if span_type == "pending_span" and span.parent_id:
        # A pending span's parent is the span that has started. That span's own parent is in an attribute.
        parent_id = str(span.attributes.pop("logfire.pending_parent_id", ""))
        span.span_id, span.parent_id, span.ended_us = span.parent_id, parent_id if parent_id.strip("0") else "", None
        del span.attributes["logfire.span_type"]
    if span_type != "log" or not span.parent_id:
        return None
    return Log(
        run_id=span.trace_id,
        span_id=span.parent_id,
        time_us=span.started_us,
        level=level_name(span.attributes.get("logfire.level_num")),
        message=span.text(["logfire.msg"]) or span.name,
        attributes=span.attributes | {key: value for event in span.events for key, value in event.attributes.items()},
    )
