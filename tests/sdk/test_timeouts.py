"""A run that a timeout cancels has failed. One that is cancelled on purpose has not."""

import asyncio
import contextlib

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider

import runwatch
from runwatch.otel import LiveSpanProcessor
from tests.support.processes import python


@runwatch.run("desk")
async def agent():
    with runwatch.step("wait"):
        await asyncio.sleep(60)


async def cancelled_by_hand():
    task = asyncio.create_task(agent())
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def by_wait_for(work=agent):
    await asyncio.wait_for(work(), 0.01)


async def by_timeout(work=agent):
    async with asyncio.timeout(0.01):
        await work()


async def by_anyio():
    with anyio.fail_after(0.01):
        await agent()


async def with_two_that_expire_together():
    deadline = asyncio.get_running_loop().time() + 0.01
    async with asyncio.timeout_at(deadline):
        with runwatch.run("desk"), runwatch.step("wait"):
            async with asyncio.timeout_at(deadline - 1e-6):
                await asyncio.sleep(60)


async def in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(agent())


@pytest.mark.parametrize(
    "timed",
    [
        by_wait_for,
        by_timeout,
        by_anyio,
        with_two_that_expire_together,
        lambda: by_timeout(lambda: asyncio.gather(agent())),
        lambda: by_timeout(in_a_group),
        lambda: by_timeout(cancelled_by_hand),
        lambda: by_wait_for(in_a_group),
        lambda: by_wait_for(lambda: asyncio.wait_for(agent(), 60)),
    ],
)
def test_a_run_that_times_out_has_failed_in_the_step_that_was_waiting(captured, timed):
    with pytest.raises(TimeoutError):
        asyncio.run(timed())

    step, run = captured.spans
    assert (step["status"], run["status"], run["error"]["type"]) == ("cancelled", "failed", "TimeoutError")
    assert run["error"]["cause_id"] == step["span_id"]


def test_a_run_that_is_cancelled_inside_a_timeout_or_after_one_is_cancelled(captured):
    async def patient():
        with contextlib.suppress(TimeoutError):
            await by_timeout(lambda: asyncio.sleep(60))
        started.set()
        async with asyncio.timeout(60):
            await asyncio.wait_for(agent(), 60)

    async def main():
        task = asyncio.create_task(patient())
        await started.wait()
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    started = asyncio.Event()
    asyncio.run(main())
    assert captured.span("desk")["status"] == "cancelled"


@pytest.mark.parametrize(
    "timed", ["await asyncio.wait_for(agent(), 0.5)", "async with asyncio.timeout(0.5): await agent()"]
)
def test_a_timeout_that_began_before_the_sdk_was_set_up_counts_too(gateway, timed):
    script = f"""if True:
        import asyncio, runwatch
        async def agent():
            with runwatch.run("desk"):
                await asyncio.sleep(60)
        async def main():
            {timed}
        asyncio.run(main())
    """
    python(script, RUNWATCH_URL=gateway.url)
    assert [event["status"] for event in gateway.events if event["type"] == "end"] == ["failed"]


def test_a_live_span_that_a_timeout_cuts_off_does_not_read_as_ok(captured):
    provider = TracerProvider()
    provider.add_span_processor(LiveSpanProcessor())

    async def traced():
        with provider.get_tracer("framework").start_as_current_span("agent"):
            await asyncio.sleep(60)

    with pytest.raises(TimeoutError):
        asyncio.run(by_wait_for(traced))
    assert (captured.span("agent")["status"], captured.span("agent")["error"]["type"]) == ("failed", "TimeoutError")
