"""What bounds a gateway's memory. The long version of the harness measures it."""

from contextlib import ExitStack

import pytest

from runwatch_server.http.bodies import MAX_BODY_BYTES, HttpError, MemoryBudget

MIB = 2**20


def admitted(allowance, stack, size):
    """How many more requests of this size it takes."""
    for count in range(1000):
        try:
            stack.enter_context(allowance.share()).grow_to(size)
        except HttpError as refusal:
            assert (refusal.status, refusal.headers) == (503, {"Retry-After": "1"})
            return count
    return None


def test_a_flood_is_refused_early_and_the_room_comes_back():
    allowance = MemoryBudget()
    for _ in range(2):
        with ExitStack() as stack:
            assert admitted(allowance, stack, MIB) == 25


def test_the_largest_body_gets_in_beside_small_ones_and_a_second_has_to_wait():
    allowance = MemoryBudget()
    with ExitStack() as stack:
        stack.enter_context(allowance.share()).grow_to(MIB)
        stack.enter_context(allowance.share()).grow_to(MAX_BODY_BYTES)
        with pytest.raises(HttpError), allowance.share() as second:
            second.grow_to(MAX_BODY_BYTES)
        assert admitted(allowance, stack, MIB) == 23
