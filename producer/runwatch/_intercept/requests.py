"""Recording calls made with requests, including the retries that urllib3 makes beneath it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from runwatch._guard import own_traffic
from runwatch._intercept import taps
from runwatch._intercept.exchange import Exchange, begin, is_watching
from runwatch._patching import Patch, wrap


class _Attempts:
    def __init__(self, request: Any) -> None:
        self._request = request
        self.exchange: Exchange | None = None

    def begin(self) -> None:
        request = self._request
        body = request.body if isinstance(request.body, bytes | str) else None
        self.exchange = begin(request.method, request.url, request.headers, body)

    def end(self, response: Any, error: BaseException | None) -> None:
        if self.exchange is not None:
            if response is not None:
                self.exchange.responded(response.status, response.headers)
            self.exchange.finish(error, at_end=True)


_attempts: ContextVar[_Attempts | None] = ContextVar("runwatch_attempts", default=None)


def _patch(requests: Any) -> None:
    @wrap(requests.adapters.HTTPAdapter, "send")
    def send(original: Callable[..., Any], adapter: object, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_watching():
            return original(adapter, request, *args, **kwargs)
        attempts = _Attempts(request)
        attempts.begin()
        tokens = _attempts.set(attempts), own_traffic.set(True)  # or the http.client patch would record it again
        try:
            response = original(adapter, request, *args, **kwargs)
        except BaseException as exception:
            attempts.end(None, exception)
            raise
        finally:
            _attempts.reset(tokens[0])
            own_traffic.reset(tokens[1])
        if attempts.exchange is not None:
            attempts.exchange.responded(response.status_code, response.headers)
            taps.attach(response, attempts.exchange)
        return response

    @wrap(requests.adapters.Retry, "increment")
    def increment(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        retry = original(*args, **kwargs)  # raises when no retries are left
        if (attempts := _attempts.get()) is not None:
            attempts.end(kwargs.get("response"), kwargs.get("error"))
            attempts.begin()
        return retry

    taps.tap_iterator(requests.Response, "iter_content", _as_bytes)
    taps.tap_close(requests.Response, "close")


def _as_bytes(chunk: bytes | str) -> bytes:
    return chunk.encode(errors="replace") if isinstance(chunk, str) else chunk


PATCHES: dict[str, Patch] = {"requests": _patch}
