"""Carrying the current span through `queue.Queue` and `asyncio.Queue`, so that a worker works for whoever fed it.

Items are not wrapped. Each queue gets a table, by the ids of its items, of the places from which they were put.

A queue may also be a pool of clients, or carry replies, and then whoever takes from it must stay in their own run. So
nothing is handed to the thread or task that began its own run, an item that is put back carries nothing, and neither
does a `LifoQueue`, which is how libraries pool connections.
"""

import functools
import inspect
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from runwatch import _context
from runwatch._guard import guarded
from runwatch._patching import Patch, wrap
from runwatch._places import Handover, Place, current_owner
from runwatch._pools import is_library_daemon

_TABLE = "_runwatch_senders"


class _Sent(NamedTuple):
    place: Place | None
    is_second_hand: bool  # a worker put it while working for someone else, so it may be a reply


@guarded
def _note_sender(queue: Any, item: object) -> None:
    place, handover = _context.innermost(), _context.current.get()
    table: dict[int, deque[_Sent]] | None = vars(queue).get(_TABLE)
    if isinstance(handover, Handover) and handover.taken == (id(queue), id(item)):
        place = None
    if place is None and not table:
        return
    # A table that is larger than its queue is left over from items that were taken out behind our back.
    if table is None or len(table) > len(queue.queue if hasattr(queue, "queue") else queue._queue):
        table = vars(queue)[_TABLE] = {}
    table.setdefault(id(item), deque()).append(_Sent(place, _context.is_on_behalf()))


@guarded
def _take_over(queue: Any, item: object) -> None:
    sent, table = _Sent(None, False), vars(queue).get(_TABLE)
    if table and (senders := table.get(id(item))):
        sent = senders.popleft()
        if not senders:
            del table[id(item)]
    handover = _context.current.get()
    if not isinstance(handover, Handover) or handover.awaited != id(queue):
        if sent.place is None and _context.innermost() is None:
            return
        handover = _new_handover()
    handover.awaited, handover.taken = None, (id(queue), id(item))
    if _is_work(handover, sent, id(queue)):
        home = handover._outer
        is_home = sent.place is None or (home is not None and home._run_id == sent.place._run_id)
        handover.sender, handover.source = None if is_home else sent.place, id(queue)
        handover._otel_outer = None if is_home else _context.current_otel_span()
        if not is_home and current_owner() == threading.get_ident() and is_library_daemon(threading.current_thread()):
            _context.housekeeping_place.set(sent.place)


def _is_work(handover: Handover, sent: _Sent, queue_id: int) -> bool:
    """Whether the item decides for whom the taker works from now on."""
    if handover._owner is not None:
        return False
    is_worker = handover.source == queue_id
    if sent.place is None:
        return is_worker
    if handover._outer is None or handover._outer._has_ended():
        return True
    # The taker is in a run that is still going, and leaves it only on good evidence.
    if sent.is_second_hand:
        return is_worker and handover.sender is not None
    return is_worker or not sent.place._has_ended()


def _new_handover() -> Handover:
    home = None if _context.is_on_behalf() else _context.innermost()
    handover = Handover(_context.current.get() or _context.here())
    if home is not None and home._owner == current_owner() and not home._has_ended():
        handover._owner = home._owner
    _context.current.set(handover)
    return handover


@guarded
def _await_item(queue: object) -> None:
    _new_handover().awaited = id(queue)


def _patch_queues(module: Any) -> None:
    # These two methods run under the queue's lock. They are also reached by a `get` that was waiting before the patch.
    def put(original: Callable[..., Any], queue: object, item: object, *args: Any, **kwargs: Any) -> Any:
        _note_sender(queue, item)
        return original(queue, item, *args, **kwargs)

    def get(original: Callable[..., Any], queue: object, *args: Any, **kwargs: Any) -> Any:
        item = original(queue, *args, **kwargs)
        _take_over(queue, item)
        return item

    for queue_type in (module.Queue, module.PriorityQueue):
        wrap(queue_type, "_put")(put)
        wrap(queue_type, "_get")(get)


def _patch_asyncio_queues(module: Any) -> None:
    _patch_queues(module)
    original = module.Queue.get

    # `wait_for(queue.get())` may run the coroutine in another task. The handover is made here, in the caller's.
    @functools.wraps(original)
    def get(queue: object) -> Any:
        _await_item(queue)
        return original(queue)

    module.Queue.get = getattr(inspect, "markcoroutinefunction", lambda function: function)(get)


PATCHES: dict[str, Patch] = {"queue": _patch_queues, "asyncio.queues": _patch_asyncio_queues}
