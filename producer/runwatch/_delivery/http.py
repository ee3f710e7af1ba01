"""The transport that posts events to a gateway over HTTP."""

import http.client
from collections.abc import Sequence
from urllib.parse import urlsplit

import msgspec

from runwatch._model.transport import Line, Undelivered

_TIMEOUT_S = 10


class _Rejection(msgspec.Struct):
    reason: str


class _Receipt(msgspec.Struct):
    accepted: int
    rejected: list[_Rejection]


class HttpTransport:
    def __init__(self, url: str, key: str) -> None:
        parts = urlsplit(url)
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = connect(parts.netloc, timeout=_TIMEOUT_S)
        self._path = parts.path.rstrip("/") + "/v1/events"
        self._headers = {"Content-Type": "application/x-ndjson"} | ({"Authorization": f"Bearer {key}"} if key else {})

    def send(self, lines: Sequence[Line]) -> list[str]:
        status, answer = self._post(b"\n".join(line.data for line in lines))
        if status == 413 and len(lines) > 1:
            half = len(lines) // 2
            return self.send(lines[:half]) + self.send(lines[half:])
        text = answer[:300].decode(errors="replace")
        if status in (400, 413):
            return [text] * len(lines)
        if status != 200:
            raise Undelivered(f"it answered {status}: {text}")
        try:
            return [rejection.reason for rejection in msgspec.json.decode(answer, type=_Receipt).rejected]
        except msgspec.DecodeError:
            raise Undelivered("what answers there is not runwatch") from None

    def close(self) -> None:
        self._connection.close()

    def _post(self, body: bytes) -> tuple[int, bytes]:
        reused = self._connection.sock is not None
        try:
            self._connection.request("POST", self._path, body, self._headers)
            response = self._connection.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            if reused and not isinstance(error, TimeoutError):  # the server had closed an idle connection
                return self._post(body)
            raise Undelivered(str(error) or type(error).__name__) from error
