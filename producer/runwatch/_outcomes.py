"""What an exception means for the span that it leaves."""

import signal
import sys

from runwatch._events import Outcome


def outcome_of(exception: BaseException) -> Outcome:
    if _raised_by_sigterm_handler(exception):
        return "cancelled"
    if isinstance(exception, GeneratorExit) or (isinstance(exception, SystemExit) and not exception.code):
        return "ok"
    asyncio = sys.modules.get("asyncio")  # slow to import, and a program without it has no tasks to cancel
    if isinstance(exception, KeyboardInterrupt) or (asyncio and isinstance(exception, asyncio.CancelledError)):
        return "cancelled"
    return "failed"


def _raised_by_sigterm_handler(exception: BaseException) -> bool:
    """The host's own handler is not wrapped, so it is known by its frame."""
    import traceback

    handler = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
    return any(frame.f_code is handler for frame, _ in traceback.walk_tb(exception.__traceback__))
