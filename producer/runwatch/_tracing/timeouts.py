"""Telling a task that a timeout cancelled from one that was cancelled on purpose. Both see only a CancelledError.

The SDK may be set up by a run that is already inside the timeout, so the hooks are on what asyncio looks up only once
the time has run out.
"""

import sys
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from runwatch._guard import guarded
from runwatch._patching import Patch, wrap

# The tasks that are unwinding after a timeout, each with the ids of the timeouts or futures that expired.
_timed_out: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


def has_timed_out(exception: BaseException) -> bool:
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or not isinstance(exception, asyncio.CancelledError):
        return False
    if "deadline exceeded" in str(exception):  # anyio gives its reason
        return True
    if not _timed_out or (loop := asyncio._get_running_loop()) is None:
        return False
    if asyncio.current_task() in _timed_out:
        return True
    from traceback import walk_tb  # slow to import

    # A task that is unwinding may cancel another by hand and wait for it, or hand it the exception to raise.
    passed = {frame for frame, _ in walk_tb(exception.__traceback__)}
    for task, causes in [(task, list(causes)) for task, causes in list(_timed_out.items()) if task.get_loop() is loop]:
        if not passed.isdisjoint(_frames(task)):
            return True
        for cause in causes:
            _mark(task._fut_waiter, cause)
    return asyncio.current_task() in _timed_out


@guarded
def _mark(future: object, cause: int) -> None:
    """Mark the task, and every task that its cancellation will reach."""
    asyncio, waiting = sys.modules["asyncio"], [future]
    while waiting:
        if isinstance(future := waiting.pop(), asyncio.Task) and cause not in _timed_out.get(future, ()):
            _timed_out.setdefault(future, set()).add(cause)
            waiting += getattr(future, "_fut_waiter", None), *_task_group_members(future)
        else:
            waiting += getattr(future, "_children", ())  # of `gather`


def _task_group_members(task: Any) -> Iterator[object]:
    for frame in _frames(task):
        for value in list(frame.f_locals.values()):
            if type(value) is sys.modules["asyncio"].TaskGroup and value._parent_task is task:
                yield from value._tasks


def _frames(task: Any) -> Iterator[FrameType]:
    coroutine = task.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await


@guarded
def _unmark(cause: int) -> None:
    for task, causes in list(_timed_out.items()):
        causes.discard(cause)
        if not causes:
            del _timed_out[task]


def _patch_timeout(timeouts: Any) -> None:
    expiring, expired = timeouts._State.EXPIRING, timeouts._State.EXPIRED

    @wrap(timeouts.Timeout, "__setattr__")
    def set_attribute(original: Callable[..., None], timeout: Any, name: str, value: object) -> None:
        original(timeout, name, value)
        if value is expiring:
            _mark(timeout._task, id(timeout))
        elif value is expired:
            _unmark(id(timeout))


def _patch_wait_for(tasks: Any) -> None:
    """From Python 3.12 on, `wait_for` uses a Timeout."""

    @wrap(tasks, "_cancel_and_wait")
    async def cancel_and_wait(original: Callable[..., Awaitable[None]], future: object, **options: Any) -> None:
        task = tasks.current_task()
        if not task.cancelling() or task in _timed_out:  # otherwise it only passes on a cancellation from outside
            _mark(future, id(future))
        try:
            await original(future, **options)
        finally:
            _unmark(id(future))


PATCHES: dict[str, Patch] = {"asyncio.timeouts": _patch_timeout}
if sys.version_info < (3, 12):
    PATCHES["asyncio.tasks"] = _patch_wait_for
