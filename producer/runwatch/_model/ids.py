"""Run and span ids, from the operating system's randomness, which neither `random.seed` nor a fork can repeat."""

import os
import time
from itertools import count

# Every span id of the SDK ends with this, which distinguishes a TRACEPARENT of runwatch's from a CI system's.
_SPAN_ID_SUFFIX = "72756e"
_SPAN_NUMBERS = 2**40


def _new_span_numbers() -> "count[int]":
    """Return a counter with a random start, so ids never collide within a process, and rarely between processes."""
    return count(int.from_bytes(os.urandom(5)))


def _reseed() -> None:
    global _span_numbers
    _span_numbers = _new_span_numbers()


_span_numbers = _new_span_numbers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed)


def now_us() -> int:
    return time.time_ns() // 1000


def new_run_id() -> str:
    # The time comes first so that runs of the same moment are stored side by side.
    return f"{int(time.time()):08x}{os.urandom(12).hex()}"


def new_span_id() -> str:
    return f"{next(_span_numbers) % _SPAN_NUMBERS:010x}{_SPAN_ID_SUFFIX}"


def is_sdk_span_id(span_id: str) -> bool:
    return span_id.endswith(_SPAN_ID_SUFFIX)
