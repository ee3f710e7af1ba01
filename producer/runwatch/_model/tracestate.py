"""How an OpenTelemetry span says which run it is part of, without leaving its own trace.

The SDK adds the entry `runwatch=<run id>-<replaced id>-<parent id>` to the W3C `tracestate` of a span that begins
inside a run. The span's descendants inherit the entry, in other services too, and every exporter sends it. Every span
with the entry is stored in that run. A span whose parent in the trace is `replaced id` is stored beneath `parent id`.
An id of all zeros means no span.
"""

import re
from typing import NamedTuple

KEY = "runwatch"
RUN_ATTRIBUTE = "runwatch.run_id"  # a log record has no tracestate, so it names its run in this attribute
CONTEXT_ATTRIBUTE = "runwatch.context"  # on the root of a run that links to another: its RunContext, as JSON

_NO_SPAN = "0" * 16
_RUN_ID = "(?!0{32})[0-9a-f]{32}"
_VALUE = re.compile(f"({_RUN_ID})-([0-9a-f]{{16}})-([0-9a-f]{{16}})")
_ENTRY = re.compile(rf"(?:^|,)\s*{KEY}=([^,\s]*)")


class Membership(NamedTuple):
    run_id: str
    replaced_id: str
    parent_id: str

    def encode(self) -> str:
        return f"{self.run_id}-{self.replaced_id or _NO_SPAN}-{self.parent_id or _NO_SPAN}"

    def parent_in_run(self, parent_in_trace: str) -> str:
        return self.parent_id if parent_in_trace == self.replaced_id else parent_in_trace


def decode(value: str | None) -> Membership | None:
    """Returns None for anything that the SDK would not have written."""
    if not value or (found := _VALUE.fullmatch(value)) is None:
        return None
    return Membership(*("" if part == _NO_SPAN else part for part in found.groups()))


def from_header(tracestate: str) -> Membership | None:
    entry = _ENTRY.search(tracestate)
    return decode(entry[1]) if entry else None


def is_run_id(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(_RUN_ID, value) is not None
