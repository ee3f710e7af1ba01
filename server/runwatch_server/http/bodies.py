"""Reading a request's body within limits."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request
from starlette.requests import ClientDisconnect

MAX_BODY_BYTES = 64 * 2**20
_MAX_BYTES_IN_PROGRESS = 24 * 2**20
_READ_S = 60


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": "1"} if self.status == 503 else {}


class MemoryBudget:
    """The bytes that the requests in progress may hold together. Past that, a request is told to come back.

    Events take some fifteen times their bytes by the time they are rows, so the limit has to be well below the largest
    body. The largest request is therefore not counted: it can always finish, and it does not shut out the small ones.
    """

    def __init__(self, limit: int = _MAX_BYTES_IN_PROGRESS) -> None:
        self._limit = limit
        self._held = 0
        self._shares: set[Share] = set()

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        self._shares.add(share)
        try:
            yield share
        finally:
            self._shares.remove(share)
            self._held -= share.size

    def _grant(self, share: "Share", size: int) -> None:
        held = self._held + size - share.size
        if held > self._limit and held - max(size, *(other.size for other in self._shares)) > self._limit:
            raise HttpError(503, "The gateway has more requests in progress than it can hold. Try again.")
        self._held, share.size = held, size


class Share:
    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.size = 0

    def grow_to(self, size: int) -> None:
        if size > self.size:
            self._budget._grant(self, size)


async def read_body(request: Request, limit: int, share: Share | None = None) -> bytes:
    """The body, decompressed. The limit holds before decompression and after it."""
    encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
    if encoding not in ("identity", "gzip"):
        raise HttpError(415, f"The content encoding {encoding[:40]!r} is not supported. Use gzip, or none.")
    too_large = HttpError(413, f"The body is larger than {limit:,} bytes, before or after decompression.")
    chunks: list[bytes] = []
    size = 0
    try:
        # Read to the end even when it is too large: a client that is still writing would miss the answer.
        async with asyncio.timeout(_READ_S):
            async for chunk in request.stream():
                size += len(chunk)
                if size > 8 * limit:
                    break
                if size <= limit:
                    chunks.append(chunk)
                    if share is not None:
                        share.grow_to(size)
    except TimeoutError:
        raise HttpError(408, f"The body did not arrive within {_READ_S} s.") from None
    except ClientDisconnect:
        raise HttpError(400, "The connection closed before the end of the body.") from None
    if size > limit:
        raise too_large
    body = b"".join(chunks)
    if encoding == "gzip":
        body = _gunzip(body, limit + 1)
        if len(body) > limit:
            raise too_large
        if share is not None:
            share.grow_to(len(body))
    return body


def _gunzip(data: bytes, at_most: int) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(at_most)
    except (OSError, EOFError, zlib.error) as error:
        raise HttpError(400, f"The body is not gzip, as its Content-Encoding says: {error}.") from None
