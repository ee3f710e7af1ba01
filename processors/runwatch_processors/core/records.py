"""What the core consumes: the records of a partitioned stream."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from runwatch._model.events import Event, Microseconds, RunId

# A log line under this id is stored, and makes no run. `runwatch doctor` sends one.
PROBE_RUN_ID = "00000000000000000000000000d0c702"
MAX_REPRICED_RUNS = 500  # in one order, since the events behind it wait


class RejectedEvent(Struct):
    """Something that was sent as an event and is not one."""

    reason: str
    body: str


class Repricing(Struct):
    """An order to price again the calls of these runs that began at or after that time."""

    run_ids: Annotated[list[RunId], Meta(max_length=MAX_REPRICED_RUNS)]
    since_us: Microseconds


class Record(Struct, kw_only=True):
    partition: int
    position: int  # rises within a partition
    time_s: float  # when the stream took the record, whatever the sender's clock said
    events: Sequence[Event] = ()
    rejected: Sequence[RejectedEvent] = ()
    repricings: Sequence[Repricing] = ()
    is_tick: bool = False  # agents could be heard at this time
    after_refusal: bool = False  # of a tick: but someone was turned away since the last one
