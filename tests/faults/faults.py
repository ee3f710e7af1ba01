"""The things that go wrong. Each happens inside a trial, which then starts whatever is left stopped."""

import errno
import signal
import subprocess
import time
from contextlib import closing, contextmanager

from runwatch_sinks.clickhouse.connection import Address, Connection
from tests.faults import topics
from tests.support.deployments import Role, http
from tests.support.processes import eventually


def kill(rig, *victims):
    """Each at a random moment after it is back at work. The others need not have recovered."""
    for victim in victims:
        rig.heal(*filter(None, (rig.broker, rig.clickhouse)))
        _back_at_work(rig, victim)
        time.sleep(rig.rng.uniform(0.2, 2))
        rig.kills += victim.stop(signal.SIGKILL) == -signal.SIGKILL
        victim.start(wait=False)


def kill_mid_insert(rig):
    """The engine builds each new part in a folder named tmp_insert_*, so it is killed on sight of one."""
    victim = rig.clickhouse or rig.deployment.gateway
    _back_at_work(rig, victim)
    engine = rig.folder / ("engine" if rig.on_kafka else "data/clickhouse")
    tables = list(engine.glob("store/*/*"))

    def being_written():
        return {part for table in tables for part in table.glob("tmp_insert_*")}

    left_over = being_written()
    eventually(lambda: being_written() - left_over, every=0.001)
    rig.kills += victim.stop(signal.SIGKILL) == -signal.SIGKILL


def _back_at_work(rig, victim):
    rig.heal(victim)
    if victim is rig.deployment.gateway:  # on a busy machine, it could be killed before it had anything to lose
        rig.wait_for_answers(2)


@contextmanager
def away(process, seconds):
    process.stop(signal.SIGKILL)
    back_at = time.monotonic() + seconds
    yield
    time.sleep(max(back_at - time.monotonic(), 0))


def partitions_of(processor):
    lines = http.get(f"{processor.url}/metrics").text.splitlines()
    return {int(line.split('"')[1]) for line in lines if line.startswith("runwatch_consumer_lag")}


def wait_until_shared_by(processors, seconds=60):
    def is_shared():
        shares = [partitions_of(processor) for processor in processors]
        assert all(shares), shares
        assert sorted(partition for share in shares for partition in share) == list(topics.PARTITIONS), shares
        return True

    eventually(is_shared, seconds, every=0.5)


def pause_past_session(rig):
    """The owner of partition 0, which also delivers alerts, wakes after another has worked on its partitions."""
    processors = rig.deployment.processors
    wait_until_shared_by(processors)
    sleeper = next(processor for processor in processors if 0 in partitions_of(processor))
    sleeper.child.send_signal(signal.SIGSTOP)
    try:
        wait_until_shared_by([processor for processor in processors if processor is not sleeper])
        time.sleep(rig.lost_after_s + 3)
    finally:
        sleeper.child.send_signal(signal.SIGCONT)
    time.sleep(3)
    rig.heal()
    wait_until_shared_by(processors)


def scale(rig, count):
    processors = rig.deployment.processors
    while len(processors) < count:
        processors.append(Role(rig.folder, "process", **rig.deployment.env))
    while len(processors) > count:
        assert processors[0].stop(signal.SIGTERM) == 0
        del processors[0]
    rig.heal()
    wait_until_shared_by(processors)


def replay_from_zero(rig):
    for processor in rig.deployment.processors:
        assert processor.stop(signal.SIGTERM) == 0
    eventually(lambda: topics.rewind(rig.deployment), every=1)
    assert set(topics.committed(rig.deployment)) == {0}


def rebalance_while_writes_are_refused(rig):
    """A processor is killed between a commit's spans and its runs. The other must not wait for its own batch."""
    first, second = rig.deployment.processors
    wait_until_shared_by([first, second])
    with _refusing(rig, "_runs"):
        eventually(lambda: all("refuse" in http.get(f"{one.url}/readyz").text for one in (first, second)))
        rig.kills += second.stop(signal.SIGKILL) == -signal.SIGKILL
        wait_until_shared_by([first], seconds=45)


@contextmanager
def _refusing(rig, table):
    """ClickHouse answers, and refuses every write to one table, so that each commit stops at the same step."""
    with closing(Connection(Address.of_server(f"{rig.clickhouse_url}/{rig.deployment.prefix}"))) as connection:
        connection.execute(f"ALTER TABLE {table} ADD CONSTRAINT refuse CHECK run_id = 'none'")
        try:
            yield
        finally:
            connection.execute(f"ALTER TABLE {table} DROP CONSTRAINT refuse")


@contextmanager
def small_disk(folder):
    """Needs the right to mount."""
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk, seconds):
    """Keep it full, also of what a merge frees meanwhile."""
    assert disk.is_mount()
    ballast, until = disk / "ballast", time.monotonic() + seconds
    with ballast.open("wb", buffering=0) as file:
        while time.monotonic() < until:
            try:
                file.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                time.sleep(0.05)
    ballast.unlink()


def acknowledge_before_writing(rig):
    """From their next start, the processors run with the commit order broken."""
    for processor in rig.deployment.processors:
        processor._command[processor._command.index("runwatch_server")] = "tests.faults.broken_commit"
