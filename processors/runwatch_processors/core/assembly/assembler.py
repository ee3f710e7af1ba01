"""Records in, rows out.

A run is never closed: an event that comes a day late corrects it. It has a verdict as soon as its root ends. Until
then it is watched, and silence decides: a run that we saw start is `lost`, and one known only by finished spans is
`partial`. Silence is measured between ticks, by the time at which the stream took each record, so neither a backlog
nor an outage nor an agent's clock can cause it.

Storage is the truth and memory a bounded cache, so a batch takes one lookup. The steps are apart so that storage can
work while the next one runs:

    batch = assembler.admit(records)
    assembler.describe(batch)                   # meanwhile: stored = load(batch.uncached)
    facts = assembler.record(batch, stored)
    changes = assembler.conclude(batch, facts)  # meanwhile, the facts are written

An assembler whose changes were not all stored is ahead of the truth, and must be thrown away.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from msgspec import Struct, field

from runwatch._model.events import End, Event, Heartbeat, Log, Snapshot, Start
from runwatch_processors.core.assembly import facts
from runwatch_processors.core.assembly.repricing import RepricedRun, reprice_run
from runwatch_processors.core.assembly.run import Run, RunChange
from runwatch_processors.core.pricing import PriceBook
from runwatch_processors.core.records import PROBE_RUN_ID, Record
from runwatch_processors.core.rows import Alert, DeadLetter, LogRow, RunRow, SnapshotRow, Span, StoredRun
from runwatch_processors.core.rules.rule import Rule
from runwatch_processors.core.rules.run_rules import StallNews, judge_run
from runwatch_processors.core.rules.stalls import StallKey, Stalls
from runwatch_processors.core.timers import Patience, Silence

_DAY_MIN = 1440
_FIRST_DAY = 19_000  # in 2022
CACHE_SPANS = 300_000
_RUN_WEIGHT = 4  # a run's own indexes take about as much memory as this many spans
_MAX_DUE_PER_BATCH = 2000


class Due(Struct):
    """A run whose timers have run out."""

    partition: int
    is_silent: bool = False
    stalls: list[StallKey] = field(default_factory=list)


class _Heard(Struct, gc=False):
    record: Record
    event: Event
    span: Span | None = None  # unless the event has none, or its run has a better one


class Batch(Struct):
    heard: dict[str, list[_Heard]]  # by run
    due: dict[str, Due]
    dead_letters: list[DeadLetter]
    probes: list[LogRow]
    uncached: list[str]
    touched: list[tuple[Run, Due]] = field(default_factory=list)

    def new_runs(self, stored: Container[str]) -> dict[str, int]:
        """Each with the minute under which it will be kept."""
        unknown = (run_id for run_id in self.uncached if run_id in self.heard and run_id not in stored)
        return {run_id: _minute_of(self.heard[run_id][0]) for run_id in unknown}


class Changes(Struct):
    spans: list[Span] = field(default_factory=list)
    snapshots: list[SnapshotRow] = field(default_factory=list)
    logs: list[LogRow] = field(default_factory=list)
    dead_letters: list[DeadLetter] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    runs: list[RunChange] = field(default_factory=list)


class Clock(NamedTuple):
    """How far a partition has been read, and since when agents could be heard on it without a break."""

    time_s: float
    listening_since_s: float


class _Partition:
    def __init__(self, patience: Patience, rules: Sequence[Rule]) -> None:
        self.silence: Silence[str] = Silence(patience.longest_tick_gap_s)
        self.stalls = Stalls(rules, Silence(patience.longest_tick_gap_s))


class Assembler:
    def __init__(
        self, patience: Patience, prices: PriceBook, rules: Sequence[Rule] = (), cache_spans: int = CACHE_SPANS
    ) -> None:
        self._patience = patience
        self._prices = prices
        self._rules = [rule for rule in rules if not rule.is_windowed]
        self._partitions: defaultdict[int, _Partition] = defaultdict(lambda: _Partition(patience, rules))
        self._cache: OrderedDict[str, Run] = OrderedDict()
        self._room = cache_spans

    def clocks(self) -> dict[int, Clock]:
        silences = {number: partition.silence for number, partition in self._partitions.items()}
        return {n: Clock(s.tick_s, s.listening_since_s) for n, s in silences.items() if s.tick_position >= 0}

    def take_over(self, row: RunRow) -> None:
        """Watch a stored run that has no verdict yet. Its timeout starts with the partition's next tick."""
        partition = self._partitions[row.partition]
        partition.silence.watch(row.run_id, self._patience.timeout_s(row.heartbeat_s))
        partition.stalls.take_over(row.run_id)

    def admit(self, records: Iterable[Record]) -> Batch:
        heard: defaultdict[str, list[_Heard]] = defaultdict(list)
        dead_letters: list[DeadLetter] = []
        for record in records:
            partition = self._partitions[record.partition]
            partition.silence.advance(record)
            partition.stalls.timers.advance(record)
            for event in record.events:
                heard[event.run_id].append(_Heard(record, event))
            if record.rejected:
                dead_letters += _dead_letters(record)
        probes = [
            facts.log_row(probe.event, minute=_minute_of(probe))
            for probe in heard.pop(PROBE_RUN_ID, ())
            if isinstance(probe.event, Log)
        ]
        due: dict[str, Due] = {}
        for number, partition in self._partitions.items():
            for run_id in islice(partition.silence.overdue(), _MAX_DUE_PER_BATCH):
                due[run_id] = Due(number, is_silent=run_id not in heard)
            for key in islice(partition.stalls.timers.overdue(), _MAX_DUE_PER_BATCH):
                due.setdefault(key[0], Due(number)).stalls.append(key)
        uncached = [run_id for run_id in {**heard, **due} if run_id not in self._cache]
        return Batch(dict(heard), due, dead_letters, probes, uncached)

    def describe(self, batch: Batch) -> None:
        """Make the span rows, which follow from each event alone."""
        for heard in chain.from_iterable(batch.heard.values()):
            if isinstance(heard.event, Start | End):
                heard.span = facts.span_row(heard.event, position=heard.record.position, prices=self._prices)

    def record(self, batch: Batch, stored: Mapping[str, StoredRun]) -> Changes:
        """The facts that are new, each under its run's minute."""
        changes = Changes(dead_letters=batch.dead_letters, logs=batch.probes)
        for run_id in {**batch.heard, **batch.due}:
            heard = batch.heard.get(run_id, [])
            due = batch.due.get(run_id) or Due(heard[0].record.partition)
            run = self._take(run_id, due.partition, stored.get(run_id))
            if run is None and not heard:
                self._forget(run_id, due)  # it has been deleted
                continue
            run = run or Run(run_id, due.partition, StoredRun(minute=_minute_of(heard[0])))
            for one in heard:
                _record(run, one, changes)
            batch.touched.append((run, due))
        return changes

    def conclude(self, batch: Batch, changes: Changes) -> Changes:
        """Add to the changes what follows from whole runs."""
        for run, due in batch.touched:
            partition, heard = self._partitions[due.partition], batch.heard.get(run.run_id, ())
            due.stalls = partition.stalls.trusted(run, due.stalls)
            active_ids = [_apply(run, one) for one in heard]
            if due.is_silent:
                run.fall_silent(partition.silence.tick_position)
            stalls = partition.stalls.news(run, active_ids, due.stalls)
            self._conclude(run, changes, stalls, restart_timeout=bool(heard) or due.is_silent)
        # The newest run stays whatever its size, or each span of a huge one would load it all again.
        while self._room < 0 and len(self._cache) > 1:
            self._room += _weight(self._cache.popitem(last=False)[1])
        return changes

    def repair(self, partition: int, stored: Mapping[str, StoredRun]) -> Changes:
        """Conclude runs whose spans are ahead of their rows, where no replay will."""
        changes = Changes()
        for run_id, run in stored.items():
            self._conclude(Run(run_id, partition, run), changes, {}, restart_timeout=True)
        return changes

    def reprice(self, stored: Mapping[str, StoredRun], since_us: int, position: int) -> list[RepricedRun]:
        """Call this between batches, when storage has all that the cache has. The runs are loaded again when needed."""
        for run_id in stored.keys() & self._cache.keys():
            self._room += _weight(self._cache.pop(run_id))
        return [new for run in stored.values() if (new := reprice_run(run, self._prices, since_us, position))]

    def _forget(self, run_id: str, due: Due) -> None:
        partition = self._partitions[due.partition]
        partition.silence.forget(run_id)
        for key in due.stalls:
            partition.stalls.timers.forget(key)

    def _take(self, run_id: str, partition: int, stored: StoredRun | None) -> Run | None:
        if (run := self._cache.pop(run_id, None)) is not None:
            self._room += _weight(run)
            return run
        return None if stored is None else Run(run_id, partition, stored)

    def _conclude(self, run: Run, changes: Changes, stalls: StallNews, *, restart_timeout: bool) -> None:
        change = run.conclude()
        changes.runs.append(change)
        self._partitions[run.partition].stalls.note(change)
        silence = self._partitions[run.partition].silence
        if not change.after.watched:
            silence.forget(run.run_id)
        elif restart_timeout:
            silence.watch(run.run_id, self._patience.timeout_s(run.heartbeat_s))
        if not run.imported:
            now_us = int(silence.latest_s * 1e6) if silence.latest_s > 0 else change.after.last_us
            changes.alerts += judge_run(self._rules, run, change, stalls, now_us)
        self._cache[run.run_id] = run
        self._room -= _weight(run)


def _record(run: Run, heard: _Heard, changes: Changes) -> None:
    if heard.span is not None and run.lacks(heard.span):
        heard.span.minute = run.minute
        changes.spans.append(heard.span)
        return
    heard.span = None
    if isinstance(heard.event, Snapshot):
        changes.snapshots.append(facts.snapshot_row(heard.event, minute=run.minute))
    elif isinstance(heard.event, Log):
        changes.logs.append(facts.log_row(heard.event, minute=run.minute))


def _apply(run: Run, heard: _Heard) -> str:
    """Returns the id of the span in which the event is activity, if it is any."""
    event = heard.event
    is_news = run.note_time(event.time_us)
    run.imported &= event.imported
    if heard.span is not None:
        is_news |= run.add(facts.without_bulk(heard.span))
    elif isinstance(event, End):
        run.note_time(event.started_us)  # as it would have, had it come before its better
    run.hear(heard.record.position, is_news=is_news)
    if isinstance(event, Heartbeat):
        run.heartbeat_s = max(run.heartbeat_s or 0, event.interval_s)
        return ""
    return event.span_id or "" if is_news else ""


def _minute_of(first: _Heard) -> int:
    """Each day is a partition, so a wrong clock must not make thousands: old days are rounded up to one in sixteen."""
    now = int(first.record.time_s) // 60
    day, of_day = divmod(min(max(first.event.time_us // 60_000_000, _FIRST_DAY * _DAY_MIN), now), _DAY_MIN)
    return (day if now // _DAY_MIN - day < 32 else day | 15) * _DAY_MIN + of_day


def _weight(run: Run) -> int:
    return _RUN_WEIGHT + run.weight


def _dead_letters(record: Record) -> list[DeadLetter]:
    return [
        DeadLetter(
            partition=record.partition,
            position=record.position,
            number=number,
            time_us=int(record.time_s * 10**6),
            reason=rejected.reason,
            body=rejected.body,
        )
        for number, rejected in enumerate(record.rejected)
    ]
