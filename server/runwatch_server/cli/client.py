"""The HTTP client with which the commands call the API."""

import json
import os
import urllib.error
import urllib.request
from decimal import Decimal
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from runwatch._delivery.settings import DEFAULT_URL
from runwatch_server.cli.terminal import printable
from runwatch_server.errors import CommandError

T = TypeVar("T")

_TIMEOUT_S = 90


class Unreachable(CommandError):
    """The server did not answer or is unavailable. A later try may work."""


class Api:
    def __init__(self, url: str | None = None, key: str | None = None, variable: str = "RUNWATCH_API_URL") -> None:
        """`variable` is the environment variable that error messages tell the user to set."""
        self._variable = variable
        url = url or os.environ.get("RUNWATCH_API_URL") or os.environ.get("RUNWATCH_URL") or DEFAULT_URL
        if not url.startswith(("http://", "https://")) or "@" in url:
            raise CommandError("Set RUNWATCH_API_URL to the http[s]://host:port of `runwatch up` or `runwatch serve`.")
        self.url = url.rstrip("/")
        key = (key or os.environ.get("RUNWATCH_API_KEY") or os.environ.get("RUNWATCH_KEY") or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise CommandError("RUNWATCH_API_KEY or RUNWATCH_KEY is wrong: it must be printable ASCII.")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # ignore proxies, as the SDK does

    def sql_lines(self, query: str) -> bytes:
        """One JSON object a line, exactly as the server wrote it."""
        return self._post("/api/sql", query)

    def sql(self, query: str) -> tuple[list[str], list[list[Any]]]:
        """The names of the columns, and the rows. Fractions are Decimals, so that no digit is lost."""
        names, *rows = (
            json.loads(line, parse_float=Decimal) for line in self._post("/api/sql?rows=arrays", query).splitlines()
        )
        return names, rows

    def read(self, answer: type[T], path: str, /, **parameters: object) -> T:
        try:
            return msgspec.json.decode(self.fetch(path, **parameters), type=answer)
        except msgspec.DecodeError:
            raise CommandError(self._not_ours("with something else")) from None

    def fetch(self, path: str, /, **parameters: object) -> bytes:
        given = {name: value for name, value in parameters.items() if value is not None}
        return self._ask(f"{path}?{urlencode(given, doseq=True, errors='replace')}", None)

    def post(self, path: str, body: bytes, timeout_s: float) -> Any:
        return json.loads(self._ask(path, body, timeout_s), parse_float=Decimal)

    def _post(self, path: str, text: str) -> bytes:
        return self._ask(path, text.encode(errors="surrogateescape"))

    def _ask(self, path: str, body: bytes | None, timeout_s: float = _TIMEOUT_S) -> bytes:
        request = urllib.request.Request(self.url + path, body, self._headers | {"Content-Type": "text/plain"})
        try:
            with self._opener.open(request, timeout=timeout_s) as response:
                answer: bytes = response.read()
                return answer
        except urllib.error.HTTPError as error:
            raise (Unreachable if error.code > 500 else CommandError)(printable(self._explain(error))) from None
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise Unreachable(
                f"Nothing answers at {self.url} ({reason}). Start `runwatch up`, or set {self._variable}."
            ) from None

    def _explain(self, error: urllib.error.HTTPError) -> str:
        try:
            return str(json.load(error)["error"])
        except (ValueError, KeyError, TypeError):
            return self._not_ours(str(error.code))

    def _not_ours(self, how: str) -> str:
        what, role = ("API", "serve") if self._variable == "RUNWATCH_API_URL" else ("gateway", "gateway")
        return (
            f"{self.url} answered {how}, so it is not runwatch's {what}. "
            f"Set {self._variable} to the address of `runwatch up` or `runwatch {role}`."
        )
