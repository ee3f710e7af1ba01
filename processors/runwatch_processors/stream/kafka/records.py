"""The records of the events topic.

Gateways also write ticks, rejected events and repricing requests to it, under reserved keys.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from runwatch._model import kafka
from runwatch._model.wire import in_packs
from runwatch_processors.core.records import Record, RejectedEvent, Repricing
from runwatch_processors.ingest.intake import Intake, Malformed, check_breadth

TICK_KEY = b"tick"
AFTER_REFUSAL = b"refused"  # This is a tick's value after a refused request. A tick is otherwise empty.
REJECTED_KEY = b"rejected"
REPRICE_KEY = b"reprice"
# A gateway has already searched these events for secrets. Skipping the search saves a fifteenth of a processor's work.
MASKED_KEY = b"masked"

_decode_rejected = msgspec.json.Decoder(RejectedEvent).decode_lines


class KafkaRecord(NamedTuple):
    partition: int
    offset: int
    time_s: float
    key: bytes | None
    value: bytes


def rejected_values(rejected: Sequence[RejectedEvent]) -> Iterator[bytes]:
    for pack in in_packs(map(msgspec.json.encode, rejected), len, kafka.PACK_BYTES):
        yield b"\n".join(pack)


def read_record(raw: KafkaRecord, epoch: int, partitions: int, max_event_bytes: int) -> Record:
    """Decode a Kafka record. This never raises, whatever the record holds, because anyone may write to the topic.

    `epoch` counts the times that the topic was recreated, so that positions rise even when offsets start again.
    """
    position = epoch << 48 | raw.offset
    record = Record(partition=raw.partition, position=position, time_s=raw.time_s, is_tick=raw.key == TICK_KEY)
    if record.is_tick:
        record.after_refusal = raw.value == AFTER_REFUSAL
        return record
    intake = Intake(max_event_bytes, is_masked=raw.key == MASKED_KEY)
    try:
        if raw.key == REJECTED_KEY:
            intake.rejected = _decode_rejected(raw.value)
        elif raw.key == REPRICE_KEY:
            order = msgspec.json.decode(raw.value, type=Repricing)
            order.run_ids = [one for one in order.run_ids if kafka.partition_of(one, partitions) == raw.partition]
            record.repricings = [order]
        else:
            # Only oversized records are checked, so what a gateway has acknowledged is never rejected here.
            if len(raw.value) > max_event_bytes:
                check_breadth(raw.value, is_json=True)
            intake.add_lines(_lines(raw.value))
            _keep_own_runs(intake, raw.partition, partitions)
    except (Malformed, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        intake = Intake()
        intake.reject(str(error), raw.value)
    record.events, record.rejected = intake.events, intake.rejected
    return record


def _lines(value: bytes) -> list[bytes]:
    """Split a record into events. It holds either one event per line, or a single event indented over many lines."""
    lines = value.split(b"\n")
    return [value] if lines[0].strip() == b"{" else lines


def _keep_own_runs(intake: Intake, partition: int, partitions: int) -> None:
    """Reject the events of runs that belong in another partition.

    A run that was split between partitions would have two owners, each overwriting the other's totals.
    """
    homes = {run_id: kafka.partition_of(run_id, partitions) for run_id in {event.run_id for event in intake.events}}
    if all(home == partition for home in homes.values()):
        return
    intake.events = [event for event in intake.events if homes[event.run_id] == partition]
    for run_id, line in intake.lines:
        if homes[run_id] != partition:
            reason = f"the run belongs in partition {homes[run_id]}, not {partition}: key by run id, with murmur2"
            intake.reject(reason, line)
