"""Delivery in the background, so that the host never waits for the network.

Two threads share the work. The first sends the queue; while the server is away it writes it to the spool instead, so
that a server which hangs does not keep events in memory. The second delivers the spool, and so finds out when the
server is back.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from runwatch._capture.privacy import without_content
from runwatch._delivery.spool import Spool
from runwatch._guard import own_traffic, report, warn
from runwatch._model import wire
from runwatch._model.events import End, Event, Heartbeat, Start
from runwatch._model.ids import now_us
from runwatch._model.transport import Line, Transport, Undelivered

MAX_QUEUED_BYTES = 32 * 2**20
_BATCH_BYTES = 2**20
_ENTRY_BYTES = 256  # what a queued event costs in memory besides its line
_LINGER_S = 0.02  # wait for more events to batch, since a request costs far more than an event
_FIRST_RETRY_S = 0.1
_SPOOL_LOOK_S = 5


class _Queued(Struct, gc=False):
    run_id: str
    data: bytes
    starts: str | None  # the id of the span, if the event is its start


class Sender:
    """Queues events and delivers them.

    A full queue drops new events, and a full spool drops its oldest. Both kinds of drop are counted.
    """

    def __init__(self, connect: Callable[[], Transport], address: str, spool: Spool, heartbeat_s: float) -> None:
        self._address = address
        self._spool = spool
        self._heartbeat_s = heartbeat_s
        # Reentrant, since a finalizer or a signal handler may record while its own thread is recording. Nothing is
        # logged while it is held: a logging handler may record too, and would take the two locks in the other order.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[_Queued] = deque()
        self._queued_bytes = 0
        self._open_spans: dict[str, str] = {}  # span id to run id
        self._announced_runs: set[str] = set()  # the runs for which a heartbeat has been sent
        self._own_files: set[Path] = set()
        self._accepted = self._secured = self._settled = self._dropped = self._dropped_at_last_flush = (
            self._flushing
        ) = 0
        self._idle = self._closed = self._server_away = self._try_failed = False
        self._spool_waits = True  # an earlier process may have left something
        self._wake_spool_sender = threading.Event()
        for work in (self._send_queue, self._send_spool):
            threading.Thread(target=work, args=(connect(),), name=f"runwatch{work.__name__}", daemon=True).start()

    def record(self, event: Event) -> None:
        with self._lock:
            starts = None
            if type(event) is Start:
                starts = event.span_id
                self._open_spans[starts] = event.run_id
            elif type(event) is End:
                self._open_spans.pop(event.span_id, None)
            is_queued = self._enqueue(event, starts, MAX_QUEUED_BYTES)
            # An end event, stripped to its outcome and numbers, may exceed the queue's limit. If it were dropped, a
            # successful run would be marked `lost`.
            if not is_queued and type(event) is End:
                bare = replace(without_content(event), output="[dropped: too much was waiting to be sent]")
                self._enqueue(bare, None, MAX_QUEUED_BYTES + MAX_QUEUED_BYTES // (4 if event.parent_id else 2))
        if not is_queued and starts is None:  # a dropped start is not counted, since the end repeats it
            self._drop(1, f"more than {MAX_QUEUED_BYTES // 2**20} MiB of them are waiting to be sent")

    def take_over(self, previous: "Sender") -> None:
        """Adopt the previous sender's open spans, so that their runs keep getting heartbeats."""
        self._open_spans |= previous._open_spans

    def _enqueue(self, event: Event, starts: str | None, limit: int) -> bool:
        data = wire.encode(event)
        if self._queued_bytes + len(data) > limit:
            return False
        self._queue.append(_Queued(event.run_id, data, starts))
        self._queued_bytes += len(data) + _ENTRY_BYTES
        self._accepted += 1
        if self._idle:
            self._idle = False
            self._changed.notify_all()
        return True

    def flush(self, timeout_s: float) -> bool:
        """True if the server has all that was recorded since the last flush."""
        with self._changed:
            target = self._accepted
            self._look_in_spool()
            delivered = self._hurry(lambda: self._settled >= target and not self._spool_waits, timeout_s)
            complete = self._dropped == self._dropped_at_last_flush
            self._dropped_at_last_flush = self._dropped
            return delivered and complete

    def secure(self) -> None:
        """Copy the queued events to the spool, unless they have been copied already.

        The server may then receive an event twice, which is harmless.
        """
        with self._changed:
            new = self._accepted - max(self._secured, self._settled)
            lines, self._secured = self._lines_of(islice(reversed(self._queue.copy()), new)), self._accepted
        if lines:
            self._put_in_spool(lines)

    def close(self, timeout_s: float) -> None:
        """Deliver what can be delivered in time, and leave the rest in the spool."""
        with self._changed:
            self._look_in_spool()
            # Try once more: the server may be back, and a successful run is marked `lost` if its end stays in the
            # spool.
            self._try_failed = False
            self._hurry(lambda: not self._queue and (self._try_failed or not self._spool_waits), timeout_s)
            self._closed = True
            self._changed.notify_all()
            self._wake_spool_sender.set()
            left = self._lines_of(self._queue)
        if dropped := self._dropped + (0 if not left or self._put_in_spool(left) else len(left)):
            warn("runwatch could not deliver %d events whole to %s.", dropped, self._address)

    def _look_in_spool(self) -> None:
        """Wake the thread that sends the spool. Worker processes leave events there even while the server is up."""
        self._spool_waits = True
        self._wake_spool_sender.set()

    def _hurry(self, done: Callable[[], bool], timeout_s: float) -> bool:
        self._flushing += 1
        self._changed.notify_all()
        try:
            return self._changed.wait_for(done, timeout_s)
        finally:
            self._flushing -= 1

    def _send_queue(self, transport: Transport) -> None:
        own_traffic.set(True)
        next_heartbeat = time.monotonic() + self._heartbeat_s
        while self._await_work(next_heartbeat):
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + self._heartbeat_s
                self._announced_runs &= self._open_runs() if self._server_away else set()
            with self._changed:
                # The batch stays in the queue until it has been sent or spooled.
                batch = next(wire.in_packs(self._queue.copy(), lambda entry: len(entry.data), _BATCH_BYTES), [])
                lines, unannounced = self._lines_of(batch), self._open_runs() - self._announced_runs
            lines += self._heartbeats(unannounced)
            if not lines or self._send_or_spool(transport, lines):
                self._announced_runs |= unannounced
                self._settle(len(batch))
            else:
                time.sleep(min(1, self._heartbeat_s))
        transport.close()

    def _await_work(self, next_heartbeat: float) -> bool:
        with self._changed:
            self._idle = True
            until_heartbeat = max(next_heartbeat - time.monotonic(), 0)
            self._changed.wait_for(lambda: self._queue or self._closed, until_heartbeat)
            self._idle = False
            if self._queue and self._queued_bytes < _BATCH_BYTES:
                self._changed.wait_for(lambda: self._flushing or self._closed, _LINGER_S)
            return not self._closed

    def _send_or_spool(self, transport: Transport, lines: list[Line]) -> bool:
        if self._server_away:  # spool first, and try the server only if the disk cannot be written
            return self._put_in_spool(lines) or self._send(transport, lines)
        return self._send(transport, lines) or self._put_in_spool(lines)

    def _settle(self, count: int) -> None:
        with self._changed:
            for _ in range(count):
                self._queued_bytes -= len(self._queue.popleft().data) + _ENTRY_BYTES
            self._settled += count
            self._changed.notify_all()

    def _send_spool(self, transport: Transport) -> None:
        own_traffic.set(True)
        retry_s = _FIRST_RETRY_S
        while not self._closed:
            self._wake_spool_sender.clear()
            if self._empty_spool(transport):
                retry_s = _FIRST_RETRY_S
                self._wake_spool_sender.wait(_SPOOL_LOOK_S)
            else:
                time.sleep(_FIRST_RETRY_S)
                self._await_retry(retry_s)
                # Retry at least once per heartbeat interval: after an outage the server waits only one timeout before
                # it marks a run `lost`.
                retry_s = min(2 * retry_s, max(self._heartbeat_s - _FIRST_RETRY_S, 0))
        transport.close()

    def _await_retry(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._flushing or self._closed, seconds)

    def _empty_spool(self, transport: Transport) -> bool:
        own_files = self._own_files.copy()
        try:
            for batch in self._spool.batches():
                if batch.lines and not self._send(transport, batch.lines + self._heartbeats(self._open_runs())):
                    return False
                batch.discard()
        except OSError as error:
            report("the spool", error)
        with self._changed:
            self._own_files -= own_files  # delivered, here or by another process
            self._server_away = self._server_away and bool(self._own_files)
            self._spool_waits = bool(self._own_files) or self._wake_spool_sender.is_set()
            self._changed.notify_all()
        return True

    def _send(self, transport: Transport, lines: Sequence[Line]) -> bool:
        try:
            refusals = transport.send(lines)
        except Exception as error:
            if not self._server_away:
                reason, folder = error if isinstance(error, Undelivered) else repr(error), self._spool.folder
                warn("runwatch cannot deliver to %s: %s. Events are to wait in %s.", self._address, reason, folder)
            with self._changed:
                self._server_away = self._try_failed = True
                self._changed.notify_all()
            return False
        self._server_away = False
        if refusals:
            self._drop(len(refusals), f"{self._address} refused them: {refusals[0]}")
        return True

    def _put_in_spool(self, lines: Sequence[Line]) -> bool:
        try:
            file = self._spool.put(lines)
            if dropped := self._spool.trim():
                self._drop(dropped, f"the spool in {self._spool.folder} is full")
        except OSError as error:
            report("the spool", error)
            return False
        with self._changed:
            self._own_files.add(file)
            self._look_in_spool()
        return True

    def _lines_of(self, batch: Iterable[_Queued]) -> list[Line]:
        """Return the lines to send.

        The start of a span that has already ended is left out, since the end repeats it.
        """
        needed = (entry for entry in list(batch) if entry.starts is None or entry.starts in self._open_spans)
        return [Line(entry.run_id, entry.data) for entry in needed]

    def _open_runs(self) -> set[str]:
        return set(self._open_spans.copy().values())

    def _heartbeats(self, run_ids: Iterable[str]) -> list[Line]:
        beats = (Heartbeat(run_id=run_id, time_us=now_us(), interval_s=self._heartbeat_s) for run_id in run_ids)
        return [Line(beat.run_id, wire.encode(beat)) for beat in beats]

    def _drop(self, count: int, reason: str) -> None:
        with self._changed:
            self._dropped += count
            is_first = self._dropped == count
        if is_first:
            warn("runwatch is dropping events: %s. It will say how many at exit.", reason)
