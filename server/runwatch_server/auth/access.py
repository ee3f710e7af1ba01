"""Who may write, and who may read.

There are two sides, writing and reading. A side that has keys admits any request with one of them. A side that has no
keys relies on the address on which it listens. But any web page can make a browser call localhost, so such a side also
checks that a request's Host header names this server, and that the request does not come from another site.
"""

import hashlib
import hmac
import ipaddress
import time
from collections.abc import Sequence
from typing import Literal
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from msgspec import Struct
from starlette.types import ASGIApp, Receive, Scope, Send

from runwatch_server.http.bodies import HttpError

SESSION_COOKIE = "runwatch_session"
SESSION_S = 7 * 86_400
_PROBES = ("/healthz", "/readyz", "/metrics")
_BEFORE_SIGN_IN = ("/sign-in", "/sign-out", "/static/")

Side = Literal["write", "read"]


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        # Digests, so that a comparison takes the same time whatever the lengths.
        self._digests = list(map(_digest, keys))

    def __bool__(self) -> bool:
        return bool(self._digests)

    def __contains__(self, key: str) -> bool:
        return _is_among(_digest(key), self._digests)

    def new_session(self, key: str) -> str:
        """Return a signed session cookie.

        Every replica can verify it, it does not contain the key, and it stops working when the key is withdrawn.
        """
        ends = str(int(time.time()) + SESSION_S)
        return f"{ends}.{_signature(_digest(key), ends).decode()}"

    def has_session(self, cookie: str) -> bool:
        ends, _, signature = cookie.partition(".")
        signatures = [_signature(digest, ends) for digest in self._digests]
        return _is_among(signature.encode(errors="replace"), signatures) and int(ends) > time.time()


class Policy(Struct, frozen=True, kw_only=True):
    keys: dict[Side, Keys]  # only for the sides that this role serves
    is_loopback: bool
    hosts: Sequence[str]  # from RUNWATCH_ALLOWED_HOSTS
    public_host: str

    def check(self, request: Request) -> None:
        """Raise HttpError unless the request is allowed."""
        path = request.scope["path"]  # the path that is routed; `request.url` is built from the Host header
        side: Side = "write" if path.startswith("/v1/") else "read"
        if not (keys := self.keys.get(side)):
            if not (path in _PROBES and any(self.keys.values())):
                self._check_host(request)
                self._check_site(request)
            return
        if path in _PROBES:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and key.strip() in keys:
            return
        self._check_site(request)
        if side == "read" and path.startswith(_BEFORE_SIGN_IN):
            return
        if side == "read" and not scheme and keys.has_session(request.cookies.get(SESSION_COOKIE, "")):
            request.state.is_signed_in = True
            return
        variable = "RUNWATCH_KEY" if side == "write" else "RUNWATCH_API_KEY or RUNWATCH_KEY"
        remedy = f"Send a {side} key as `Authorization: Bearer`; runwatch takes it from {variable}."
        if any(key.strip() in others for others in self.keys.values()):
            raise HttpError(403, f"That key may not {side}. {remedy}")
        raise HttpError(401, f"{'That key is not known.' if scheme else 'This needs a key.'} {remedy}")

    def _check_host(self, request: Request) -> None:
        host = _name_of(request.headers.get("host", "localhost"))
        try:
            # An attacker can point a host name at this server (DNS rebinding), but not an IP address.
            is_ours = ipaddress.ip_address(host).is_loopback or not self.is_loopback or host == "0.0.0.0"
        except ValueError:
            is_ours = host == "localhost" or not (self.is_loopback or self.hosts)
        if not (is_ours or host in self.hosts or host == _name_of(self.public_host or "localhost")):
            raise HttpError(403, f"Without keys, this does not answer as {host[:80]!r}. See RUNWATCH_ALLOWED_HOSTS.")

    def _check_site(self, request: Request) -> None:
        headers = request.headers
        origin = headers.get("origin")
        is_foreign = origin is not None and origin.partition("://")[2] not in (
            headers.get("host"),
            self.public_host or None,
        )
        # A request for an embedded image has no Origin header, so Sec-Fetch-Site is checked too. Opening a page from
        # another site, as by a link in a chat, is allowed.
        is_embedded = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if is_foreign or (is_embedded and headers.get("sec-fetch-dest") != "document"):
            raise HttpError(403, "A page of another site may not call runwatch without a key.")


class Gate:
    """ASGI middleware that turns away the requests that the policy does not allow."""

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        try:
            if scope["type"] == "http":
                self._policy.check(Request(scope))
        except HttpError as refusal:
            answer = _turn_away(Request(scope), refusal)
        await answer(scope, receive, send)


def _turn_away(request: Request, refusal: HttpError) -> Response:
    if refusal.status == 401 and request.method == "GET" and "text/html" in request.headers.get("accept", ""):
        wanted = f"{request.scope['path']}?{request.scope['query_string'].decode(errors='replace')}".rstrip("?")
        return RedirectResponse(f"/sign-in?{urlencode({'next': wanted})}", 303)
    challenge = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {}
    return JSONResponse({"error": str(refusal)}, refusal.status, challenge)


def _name_of(host: str) -> str:
    return (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _signature(digest: bytes, ends: str) -> bytes:
    return hmac.new(digest, f"session until {ends}".encode(errors="replace"), "sha256").hexdigest().encode()


def _is_among(given: bytes, known: Sequence[bytes]) -> bool:
    return sum(hmac.compare_digest(given, one) for one in known) > 0
