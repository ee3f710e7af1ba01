"""The long version. A plan has a rig to itself, and its steps are trials that may return a remark for the table."""

import re
import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import pytest

from benchmarks.memory import MOST_MIB, peak_memory_mib
from tests.faults import faults, topics
from tests.faults.flood import SPANS_PER_REQUEST, Flood
from tests.faults.load import ALL_CLOCKS_WRONG, HOUR_S, Agents
from tests.faults.rig import Mismatch

MINUTE_S = 60


class Plan(NamedTuple):
    steps: dict[str, Callable]
    on_kafka: bool = True
    processors: int = 2
    small_disks: tuple[str, ...] = ()


def kills(rig, *, processor=0, gateway=0, broker=0, clickhouse=0, mid_insert=0):
    victims = [rig.rng.choice(rig.deployment.processors) for _ in range(processor)]
    victims += [rig.deployment.gateway] * gateway + [rig.broker] * broker + [rig.clickhouse] * clickhouse
    rig.rng.shuffle(victims)
    with rig.trial():
        for _ in range(mid_insert):
            faults.kill_mid_insert(rig)
        faults.kill(rig, *victims)


def pause(rig):
    with rig.trial():
        faults.pause_past_session(rig)


def one_three_one(rig):
    with rig.trial():
        for count in (3, 1):
            faults.scale(rig, count)
            time.sleep(3)


def outage(rig, victim):
    with rig.trial() as load, faults.away(attrgetter(victim)(rig), MINUTE_S):
        pass
    assert rig.exits == 0, "The others have to wait for it, and not exit."
    return _answers(load.answers)


def refused_writes(rig):
    with rig.trial():
        faults.rebalance_while_writes_are_refused(rig)


def full_disk(rig, disk):
    with rig.trial() as load:
        faults.fill(rig.folder / disk, 20)
    logs = "".join(process.log.read_text() for process in rig.processes())
    assert re.search("No space left|not enough space|Cannot reserve", logs), "No write was refused."
    return _answers(load.answers)


def old_backlog(rig):
    """It comes first in its plan, since a partition's clock cannot go back."""
    agents = Agents(rig.ledger.agent, rig.new_rng())
    topics.write_the_past(rig.deployment, rig.ledger, agents, HOUR_S)
    records = sum(topics.end_offsets(rig.deployment))
    for processor in rig.deployment.processors:
        processor.start(wait=False)
    with rig.trial(agents):
        pass
    return f"{records:,} records"


def wrong_clocks(rig):
    with rig.trial(Agents(rig.ledger.agent, rig.new_rng(), ALL_CLOCKS_WRONG)):
        time.sleep(rig.lost_after_s + 3)


def replay(rig):
    records = sum(topics.end_offsets(rig.deployment))
    with rig.trial():
        faults.replay_from_zero(rig)
    return f"{records:,} records"


def overload(rig):
    with rig.trial():
        flood, children = Flood(rig.deployment), [process.child for process in rig.processes()]
        capacity = flood.capacity(4)
        offered = flood.offer(12 * capacity, 12)  # a busy sender falls a little short
        flood.assert_stored()
    roles = dict.fromkeys([rig.deployment.gateway, *rig.deployment.processors])
    peaks = [peak_memory_mib(role.child.pid) for role in roles]
    remark = f"takes {capacity * SPANS_PER_REQUEST:,.0f} spans/s, offered {offered / capacity:.1f}x; "
    remark += f"{_answers(flood.answers)}; peak MiB {peaks}"
    assert flood.answers.keys() in ({200, 429}, {200, 503}), remark
    assert max(peaks) < MOST_MIB, remark
    assert offered >= 10 * capacity, remark
    assert [process.child for process in rig.processes()] == children, "A process died."
    return remark


def broken_order(rig):
    """The harness must notice."""
    faults.acknowledge_before_writing(rig)
    with pytest.raises(Mismatch, match=r"calls: \d+ missing") as caught, rig.trial(timeout_s=3):
        faults.kill(rig, rig.deployment.processors[0])
    return f"caught: {caught.value}".partition(", such as")[0]


def _answers(answers):
    return ", ".join(f"{count} x {status or 'no answer'}" for status, count in answers.items())


_MIXED = partial(kills, processor=6, gateway=6, broker=2, clickhouse=2, mid_insert=2)
_EMBEDDED = partial(kills, gateway=10, mid_insert=4)

PLANS = {
    "kills": Plan({f"kill -9, round {number}": _MIXED for number in (1, 2)}),
    "more-kills": Plan({f"kill -9, round {number}": _MIXED for number in (3, 4)}),
    "outages": Plan(
        {
            "ClickHouse away": partial(outage, victim="clickhouse"),
            "broker away": partial(outage, victim="broker"),
            "gateway away": partial(outage, victim="deployment.gateway"),
        },
        processors=1,
    ),
    "backlog": Plan(
        {"hour-old backlog": old_backlog, "1 to 3 to 1": one_three_one, "replay from zero": replay}, processors=1
    ),
    "group": Plan({"paused processor": pause, "refused writes": refused_writes, "wrong clocks": wrong_clocks}),
    "embedded": Plan(
        {
            "kill -9, round 1": _EMBEDDED,
            "kill -9, round 2": _EMBEDDED,
            "full disk": partial(full_disk, disk="data"),
            "wrong clocks": wrong_clocks,
        },
        on_kafka=False,
        small_disks=("data",),
    ),
    "disks": Plan(
        {
            "ClickHouse's disk full": partial(full_disk, disk="engine"),
            "broker's disk full": partial(full_disk, disk="logs"),
        },
        processors=1,
        small_disks=("engine", "logs"),
    ),
    "overload": Plan({"ten times the load": overload}, processors=1),
    "embedded-overload": Plan({"ten times the load": overload}, on_kafka=False),
    "broken": Plan({"acknowledged before written": broken_order}, processors=1),
}
