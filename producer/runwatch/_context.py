"""Where in a run the caller is: in this process, in the one that started it, or in OpenTelemetry's eyes."""

import os
import re
import sys
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runwatch._spans import Run

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}(-.*)?")


class Place:
    """A span beneath which others can be opened. One that is not a `Span` is recorded by someone else."""

    _run: "Run | None" = None
    _outer: "Place | None" = None  # what was current before it
    _otel_outer: Any = None  # and OpenTelemetry's current span then
    _child_errors: dict[tuple[str, str], str] | None = None

    def __init__(self, run_id: str, span_id: str, *, may_never_arrive: bool = False) -> None:
        self._run_id = run_id
        self._span_id = span_id
        self._may_never_arrive = may_never_arrive

    def _traceparent(self) -> str:
        return f"00-{self._run_id}-{self._span_id}-01"


current: ContextVar[Place | None] = ContextVar("runwatch_place", default=None)
live_otel_spans: set[int] = set()  # open, and reported by a LiveSpanProcessor


def from_traceparent(header: object, *, may_never_arrive: bool = True) -> Place | None:
    found = _TRACEPARENT.fullmatch(header.strip().lower()) if isinstance(header, str) else None
    return Place(found[1], found[2], may_never_arrive=may_never_arrive) if found else None


@cache
def _inherited() -> Place | None:
    return from_traceparent(os.environ.get("TRACEPARENT"), may_never_arrive="_RUNWATCH_EXEC" not in os.environ)


def parent(*, for_run: bool = False) -> Place | None:
    """The innermost span that runwatch will know of. A run also joins a trace of which it may hear nothing else."""
    place = current.get()
    if for_run and place is not None and place._run is not None and place._run._has_wholly_ended():
        place = None  # as in a timer that each run sets again: the next run is not a part of the last
    otel_span = current_otel_span()
    if otel_span is not None and not (place and otel_span is place._otel_outer):
        ids = otel_span.get_span_context()
        is_live = ids.span_id in live_otel_spans
        if is_live or (for_run and place is None and _inherited() is None):
            joined = Place(f"{ids.trace_id:032x}", f"{ids.span_id:016x}", may_never_arrive=not is_live)
            joined._run = place._run if place else None
            return joined
    return place or _inherited()


def is_traced() -> bool:
    """Whether a call that begins here may be recorded."""
    return parent() is not None


def activate(place: Place | None) -> None:
    """Make it the current span. OpenTelemetry's spans beneath it then join the run, unless they have a parent."""
    current.set(place)
    if "opentelemetry.trace" in sys.modules and current_otel_span() is None:
        with suppress(Exception):
            _mirror_in_otel(place)


def current_otel_span() -> Any:
    """OpenTelemetry's current span, unless there is none or it only mirrors ours."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    try:
        span = trace.get_current_span()
        return span if span.get_span_context().is_valid and not hasattr(span, "mirrors_runwatch") else None
    except Exception:  # another thread may be halfway through importing it
        return None


def _mirror_in_otel(place: Place | None) -> None:
    trace: Any = sys.modules["opentelemetry.trace"]
    span = trace.INVALID_SPAN
    if place is not None:
        sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
        span = trace.NonRecordingSpan(
            trace.SpanContext(int(place._run_id, 16), int(place._span_id, 16), False, sampled)
        )
        span.mirrors_runwatch = True
    # Never detached, only replaced: a token cannot be used in another task, where a generator may be closed.
    sys.modules["opentelemetry.context"].attach(trace.set_span_in_context(span))
