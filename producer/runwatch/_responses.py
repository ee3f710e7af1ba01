"""Runs inside a generator whose items a web server streams to a client, which may hang up."""

import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from runwatch._patching import Patch, package_of, wrap
from runwatch._places import Place
from runwatch._spans import cancel_open_spans

HUNG_UP = "The client hung up."

_GENERATOR_FLAGS = 0x20 | 0x200  # `inspect.CO_GENERATOR` and `CO_ASYNC_GENERATOR`; that module is slow to import
# These close a generator early only when the client has gone.
_WEB_SERVERS = frozenset({
    "starlette", "sse_starlette", "fastapi", "werkzeug", "flask", "django", "asgiref", "quart", "litestar", "aiohttp",
    "gunicorn", "waitress", "wsgiref", "grpc",
})  # fmt: skip

# While Starlette streams a response: the runs that its generators have begun.
streamed_runs: ContextVar[list[Place] | None] = ContextVar("runwatch_streamed_runs", default=None)


def calling_generator() -> FrameType | None:
    """The frame of the generator that has called the SDK, if it is a generator that has."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_flags & _GENERATOR_FLAGS:
        frame = frame.f_back if package_of(frame) == "runwatch" else None
    return frame


def is_read_by_server(generator: FrameType) -> bool:
    return generator.f_back is not None and package_of(generator.f_back) in _WEB_SERVERS


def _patch_starlette(responses: Any) -> None:
    """Starlette does not close the generator when the client hangs up. It leaves that to the garbage collector."""

    @wrap(responses.StreamingResponse, "stream_response")
    async def stream_response(original: Callable[..., Awaitable[None]], *args: Any, **kwargs: Any) -> None:
        runs: list[Place] = []
        streamed_runs.set(runs)
        try:
            await original(*args, **kwargs)
        except BaseException as exception:
            if isinstance(exception, OSError) or not isinstance(exception, Exception):
                cancel_open_spans("ClientDisconnect", HUNG_UP, of_runs=runs)
            raise


PATCHES: dict[str, Patch] = {"starlette.responses": _patch_starlette}
