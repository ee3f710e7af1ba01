"""Record what an agent does, as it does it. See docs/sdk.md."""

from typing import TYPE_CHECKING

from runwatch._api import current_run, llm, run, snapshot, step, tool, traceparent
from runwatch._client import flush, init
from runwatch._runs import Run
from runwatch._spans import LlmCall, Span

if TYPE_CHECKING:
    from runwatch._logging import LogHandler
else:

    def __getattr__(name: str) -> type:
        if name != "LogHandler":
            raise AttributeError(f"module 'runwatch' has no attribute {name!r}")
        from runwatch._logging import LogHandler  # `logging` would be a sixth of the time of importing runwatch

        return LogHandler


__all__ = [
    "LlmCall",
    "LogHandler",
    "Run",
    "Span",
    "current_run",
    "flush",
    "init",
    "llm",
    "run",
    "snapshot",
    "step",
    "tool",
    "traceparent",
]
