"""Watching a reply's body go by, for clients whose responses hand it out through an iterator."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from runwatch._intercept.exchange import Exchange
from runwatch._patching import wrap


class _Tap:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.is_reading = False  # a client closes a response before it hands out the last of the body

    @contextmanager
    def reading(self) -> Iterator[None]:
        self.is_reading = True
        try:
            yield
        finally:
            self.is_reading = False


# Kept beside the responses and not on them, so that they pickle and compare as before.
_taps: weakref.WeakKeyDictionary[Any, _Tap] = weakref.WeakKeyDictionary()


def attach(response: object, exchange: Exchange) -> None:
    _taps[response] = _Tap(exchange)
    weakref.finalize(response, exchange.finish).atexit = False


def tap_iterator(response_type: type, name: str, as_bytes: Callable[[Any], bytes] = bytes) -> None:
    def watched(chunks: Iterator[Any], tap: _Tap) -> Iterator[Any]:
        try:
            while True:
                with tap.reading():
                    chunk = next(chunks, None)
                if chunk is None:
                    return tap.exchange.finish(at_end=True)
                tap.exchange.received(as_bytes(chunk))
                yield chunk
        except BaseException as exception:
            if not isinstance(exception, GeneratorExit):  # the caller may read on through another iterator
                tap.exchange.finish(exception)
            raise

    @wrap(response_type, name)
    def iterate(original: Callable[..., Any], response: object, *args: Any, **kwargs: Any) -> Any:
        chunks, tap = original(response, *args, **kwargs), _taps.get(response)
        return chunks if tap is None or tap.exchange.is_finished else watched(iter(chunks), tap)


def tap_async_iterator(response_type: type, name: str) -> None:
    async def watched(chunks: AsyncGenerator[bytes, None], tap: _Tap) -> AsyncIterator[bytes]:
        try:
            async with aclosing(chunks):
                while True:
                    with tap.reading():
                        chunk = await anext(chunks, None)
                    if chunk is None:
                        tap.exchange.finish(at_end=True)
                        return
                    tap.exchange.received(chunk)
                    yield chunk
        except BaseException as exception:
            tap.exchange.finish(exception)
            raise

    @wrap(response_type, name)
    def iterate(original: Callable[..., Any], response: object, *args: Any, **kwargs: Any) -> Any:
        chunks, tap = original(response, *args, **kwargs), _taps.get(response)
        return chunks if tap is None or tap.exchange.is_finished else watched(chunks, tap)


def tap_close(response_type: type, name: str) -> None:
    @wrap(response_type, name)
    def close(original: Callable[..., Any], response: object) -> Any:
        if (tap := _taps.get(response)) is not None and not tap.is_reading:
            tap.exchange.finish()
        return original(response)


@contextmanager
def ending_on_error(exchange: Exchange | None) -> Iterator[None]:
    try:
        yield
    except BaseException as exception:
        if exchange is not None:
            exchange.finish(exception)
        raise
