"""Record what an agent does, as it does it. See docs/sdk.md."""

from typing import TYPE_CHECKING

from runwatch._delivery.client import flush, init
from runwatch._tracing.api import current_run, llm, run, snapshot, step, tool, traceparent
from runwatch._tracing.runs import Run
from runwatch._tracing.spans import LlmCall, Span

if TYPE_CHECKING:
    from runwatch._tracing.log_handler import LogHandler
else:

    def __getattr__(name: str) -> type:
        if name != "LogHandler":
            raise AttributeError(f"module 'runwatch' has no attribute {name!r}")
        from runwatch._tracing.log_handler import (
            LogHandler,  # `logging` would be a sixth of the time of importing runwatch
        )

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
