"""Translates the raw OpenTelemetry spans that the SDK's LiveSpanProcessor forwards."""

from runwatch._model.events import End, Event, Otel, RunContext, Start
from runwatch_processors.ingest.dialects.span import OtelSpan
from runwatch_processors.ingest.dialects.translate import translate_span


def translate_live(event: Start | End) -> list[Event]:
    """Return the events for a span that the SDK's LiveSpanProcessor forwarded untranslated."""
    otel, context = event.otel or Otel(), event.context or RunContext()
    told = {"deployment.environment.name": context.environment, "service.version": context.version}
    span = OtelSpan(
        trace_id=event.run_id,
        span_id=event.span_id,
        parent_id=event.parent_id or "",
        name=event.name,
        started_us=event.started_us if isinstance(event, End) else event.time_us,
        ended_us=event.time_us if isinstance(event, End) else None,
        remote_parent=event.remote_parent,
        entry=event.entry,
        failed=otel.failed,
        status_message=otel.status_message,
        scope=event.source,
        resource=otel.resource | {name: value for name, value in told.items() if value},
        attributes=event.attributes,
        events=otel.events,
    )
    events = translate_span(span)
    if isinstance(end := events[0], End) and isinstance(event, End) and event.status != "ok":
        # The SDK saw what OpenTelemetry does not record: a cancellation, a timeout or the death of the process.
        end.status, end.error, end.hides_errors = event.status, event.error, False
    return events
