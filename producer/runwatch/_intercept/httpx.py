"""Recording calls made with httpx and httpx2, which the clients of OpenAI, Anthropic and Google use.

Each retry and redirect is recorded separately.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from runwatch._intercept import taps
from runwatch._intercept.bodies import Form
from runwatch._intercept.exchange import Exchange, begin, is_watching
from runwatch._patching import Patch, wrap


def _patch(httpx: Any) -> None:
    @wrap(httpx.Client, "_send_single_request")
    def send(original: Callable[..., Any], client: object, request: Any) -> Any:
        exchange = _begin(request)
        with taps.ending_on_error(exchange):
            return _watch(original(client, request), exchange)

    @wrap(httpx.AsyncClient, "_send_single_request")
    async def send_async(original: Callable[..., Awaitable[Any]], client: object, request: Any) -> Any:
        exchange = _begin(request)
        with taps.ending_on_error(exchange):
            return _watch(await original(client, request), exchange)

    # Every way to read a body but `iter_raw` goes through these, after decompression.
    taps.tap_iterator(httpx.Response, "iter_bytes")
    taps.tap_async_iterator(httpx.Response, "aiter_bytes")
    taps.tap_close(httpx.Response, "close")
    taps.tap_close(httpx.Response, "aclose")


def _begin(request: Any) -> Exchange | None:
    if not is_watching():
        return None
    return begin(request.method, str(request.url), request.headers, _body(request))


def _body(request: Any) -> object:
    if isinstance(fields := getattr(request.stream, "fields", None), list):  # a multipart form, which is streamed
        return Form({field.name: field.value for field in fields if isinstance(getattr(field, "value", None), str)})
    return getattr(request, "_content", None)


def _watch(response: Any, exchange: Exchange | None) -> Any:
    if exchange is not None:
        exchange.responded(response.status_code, response.headers)
        if hasattr(response, "_content"):  # a mock or a cache answered
            exchange.received(response.content)
            exchange.finish(at_end=True)
        else:
            taps.attach(response, exchange)
    return response


PATCHES: dict[str, Patch] = {"httpx": _patch, "httpx2": _patch}
