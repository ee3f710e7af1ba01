"""Capture events in memory, for tests of an agent. Nothing is sent while a capture is open.

with runwatch.testing.capture() as captured:
    my_agent()
assert captured.span("search")["status"] == "ok"
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from runwatch._delivery import client
from runwatch._model import wire
from runwatch._model.events import Event

__all__ = ["Capture", "capture"]


class Capture:
    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        """Every event so far, as the JSON that would have been sent, with `kind` and `status` always present."""

    @property
    def spans(self) -> list[dict[str, Any]]:
        """The `end` events, in the order in which the spans ended."""
        return [event for event in self.events if event["type"] == "end"]

    def span(self, name: str) -> dict[str, Any]:
        """The `end` event of the one span with this name."""
        found = [span for span in self.spans if span["name"] == name]
        if len(found) != 1:
            raise LookupError(f"{len(found)} spans are named {name!r}; ended: {[span['name'] for span in self.spans]}")
        return found[0]

    def _record(self, event: Event) -> None:
        sent = msgspec.json.decode(wire.encode(event))
        self.events.append({name: getattr(event, name) for name in ("kind", "status") if hasattr(event, name)} | sent)


@contextmanager
def capture() -> Iterator[Capture]:
    """Collect the events of every thread, in place of sending them."""
    captured = Capture()
    with client.diverted(captured._record):
        yield captured
