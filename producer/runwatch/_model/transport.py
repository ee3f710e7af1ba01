"""The interface that the sender needs from a transport, such as HTTP or Kafka."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Line(NamedTuple):
    """One encoded event."""

    run_id: str
    data: bytes


class Undelivered(Exception):
    """The events may not have arrived, and a later try may work. The message says why."""


class Transport(Protocol):
    def send(self, lines: Sequence[Line]) -> list[str]:
        """Block until the lines are stored, or raise Undelivered. Returns why each refused line was refused."""

    def close(self) -> None: ...
