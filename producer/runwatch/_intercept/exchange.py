"""One HTTP request and its reply, as a span. It only watches: the caller reads the reply, at the caller's own pace."""

import os
import zlib
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from runwatch import _client, _context, _errors, _secrets, _values
from runwatch._events import End, Error, ModelCall, Outcome, Start
from runwatch._guard import guarded, own_traffic, report
from runwatch._ids import now_us
from runwatch._intercept.model_apis import ModelReply, ModelRequest, read_reply, recognize
from runwatch._intercept.streams import Stream
from runwatch._messages import Json, first, parsed, split_request
from runwatch._outcomes import outcome_of
from runwatch._spans import Span
from runwatch._values import capture, capture_name, capture_text

Headers = Mapping[Any, Any] | Iterable[tuple[Any, Any]]

_MAX_MODEL_REPLY_BYTES = 64 * 2**20  # the usage comes last, after megabytes of embeddings
_TELEMETRY_PATHS = ("/v1/traces", "/v1/logs", "/v1/metrics")
_TEXT_TYPES = ("text/", "json", "xml", "urlencoded", "javascript", "yaml")

# Those whose reply the caller has, and has neither read to its end nor closed. By run, then by span.
_unread: dict[str, dict[str, "Exchange"]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unread.clear)


def is_watching() -> bool:
    return not own_traffic.get() and _context.is_traced() and _client.is_enabled()


def begin(method: str, url: str, headers: Headers, body: object) -> "Exchange | None":
    """`body` is bytes, text, JSON data, or None for one that cannot be read without using it up."""
    try:
        if url.partition("?")[0].endswith(_TELEMETRY_PATHS):
            return None
        exchange = Exchange(method.upper(), url, _as_dict(headers), body)
    except Exception as error:
        report("an HTTP request", error)
        return None
    exchange._begin()
    return exchange


def settle_replies(run_id: str | None = None) -> None:
    """End the spans of replies that may never be read, with what has come. Reading on corrects them."""
    for key in list(_unread) if run_id is None else [run_id]:
        for exchange in list(_unread.pop(key, {}).values()):
            exchange.finish()
            exchange._ended = False


class Exchange(Span):
    _source = "runwatch.http"
    _status = 0
    _stream: Stream | None = None
    _reply: ModelReply | None = None
    _first_token_us: int | None = None
    _inflater: "zlib._Decompress | None" = None
    _glimpse = b""

    def __init__(self, method: str, url: str, headers: dict[str, str], body: object) -> None:
        _secrets.remember_headers(headers)
        parts = urlsplit(url)
        content = _content(body, headers.get("content-type", "")) if isinstance(body, bytes) else parsed(body)
        self._request: ModelRequest | None = recognize(method, parts, content)
        attributes: dict[str, object] = {"http.request.method": method, "url.full": url}
        if self._request is None:
            self._kind = "http"
            name = f"{method} {parts.netloc.rpartition('@')[2]}{capture_text(parts.path, 512)}"
            super().__init__(name, {"method": method, "url": url, "headers": headers, "body": content}, attributes)
        else:
            self._kind = "llm"
            prompt, params = split_request(content)
            self._params = capture(params)
            super().__init__(self._request.model, prompt, attributes | {"http.request.headers": headers})
        self._headers: dict[str, str] = {}
        self._body = bytearray()
        self._size = self._last_us = 0

    @guarded
    def responded(self, status: int, headers: Headers, *, still_encoded: bool = False) -> None:
        self._status, self._headers, self._last_us = status, _as_dict(headers), now_us()
        if self._request and status < 400 and "event-stream" in self._headers.get("content-type", ""):
            self._stream = self._request.api.new_stream()
        if still_encoded and self._headers.get("content-encoding") == "gzip":
            self._inflater = zlib.decompressobj(wbits=31)
        if status >= 400:  # now, since a client may raise before the reply is read
            self._tell_parent(_errors.identity_of_status(status))
        _unread.setdefault(self._run_id, {})[self._span_id] = self

    @guarded
    def received(self, chunk: bytes) -> None:
        self._last_us = now_us()
        # A little under the limit on a value, which the headers share.
        room = (_MAX_MODEL_REPLY_BYTES if self._request else _values.rules.limit * 7 // 8) - len(self._body)
        if self._inflater is not None:
            chunk = self._inflater.decompress(chunk, room) if room > 0 else b""
        self._size += len(chunk)
        if self._stream is None:
            self._body += chunk[: max(room, 0)]
        elif self._size < 4 * _MAX_MODEL_REPLY_BYTES:
            self._stream.feed(bytes(chunk))
            if self._first_token_us is None and self._stream.has_token:
                self._first_token_us = self._last_us

    def glimpsed(self, buffered: bytes) -> None:
        """What has arrived of a body that the caller may never read."""
        self._glimpse = buffered or self._glimpse

    @guarded
    def finish(self, exception: BaseException | None = None, *, at_end: bool = False) -> None:
        """`at_end`: the whole reply has been read."""
        if self._ended:
            return
        if (waiting := _unread.get(self._run_id)) is not None:
            waiting.pop(self._span_id, None)
            if not waiting:
                _unread.pop(self._run_id, None)
        if exception is not None and outcome_of(exception) == "ok":
            exception = None  # the caller stopped reading
        if exception is not None:
            self._last_us = now_us()
        try:
            if self._status:
                self._read_reply(at_end)
        finally:
            self._finish(exception)

    def _read_reply(self, at_end: bool) -> None:
        if not self._size and self._glimpse:
            self.received(self._glimpse)
        body = self._stream.body() if self._stream else self._whole_body()
        self._error, self._outcome = None, None
        if self._request is None:
            self.output = {"status": self._status, "headers": self._headers, "body": body}
        elif self._status < 400:
            self._reply = read_reply(body)
            self.output = self._reply.output
        else:
            self.output = body
        if self._status >= 400 or (self._reply and self._reply.error):
            self._fail_with(body)
        elif self._stream and at_end and not self._stream.is_complete:
            self._error = Error(type="IncompleteStream", message="The server closed the stream before its end.")
        elif self._request and not (at_end or (self._stream and self._stream.is_complete)):
            self._outcome, self._error = "cancelled", Error(message="The reply was not read to its end.")

    def _whole_body(self) -> Json:
        content = _content(bytes(self._body), self._headers.get("content-type", ""), self._size)
        is_cut = self._size > len(self._body) and isinstance(content, str) and not content.startswith("[")
        return f"{content}… [cut from {self._size:,} bytes]" if is_cut else content

    def _fail_with(self, body: Json) -> None:
        error = first(body, "error") or body
        message = first(error, "message") or (error if isinstance(first(body, "error"), str) else None)
        if not isinstance(message, str):
            message = f"{self._status} {_phrase(self._status)}".strip()
        status = self._status if self._status >= 400 else None
        error_type = capture_name(first(error, "type", "status") or "HTTPError")
        self._error = Error(type=error_type, message=capture_text(message, 2000), http_status=status)

    def _model_call(self) -> ModelCall | None:
        if self._request is None:
            return None
        call = ModelCall(model=capture_name(self._request.model), provider=self._request.provider, params=self._params)
        if (reply := self._reply) is not None:
            call.model, call.usage, call.service_tier = reply.model or call.model, reply.usage, reply.service_tier
        if self._start is not None and self._first_token_us is not None:
            call.first_token_ms = max(self._first_token_us - self._start.time_us, 0) / 1000
        return call

    def _end_event(self, start: Start, status: Outcome) -> End:
        end = super()._end_event(start, status)
        if self._status:
            end.time_us = self._last_us  # not when the caller got round to closing it
            end.attributes = end.attributes | {"http.response.status_code": self._status}
            if self._request is not None:
                end.attributes["http.response.headers"] = capture(self._headers)
        end.call_id = self._reply.response_id if self._reply else ""
        return end


def _as_dict(headers: Headers) -> dict[str, str]:
    def text(value: object) -> str:
        return value.decode("latin-1") if isinstance(value, bytes) else str(value)

    pairs = headers.items() if hasattr(headers, "items") else headers
    return {text(name).lower(): text(value) for name, value in pairs}


def _content(body: bytes, content_type: str, size: int = 0) -> Json:
    if not body:
        return None
    if content_type and not any(kind in content_type for kind in _TEXT_TYPES):
        return f"[{size or len(body):,} bytes of {content_type.partition(';')[0]}]"
    return parsed(body.decode(errors="replace"))


def _phrase(status: int) -> str:
    return next((known.phrase for known in HTTPStatus if known == status), "")
