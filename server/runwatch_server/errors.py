"""How a command fails. This module has no dependencies, so that it works when the extras are missing."""

from importlib.util import find_spec

_MODULES_OF_EXTRA = {"server": ("typer", "fastapi", "faust", "clickhouse_connect"), "local": ("chdb", "filelock")}


class CommandError(Exception):
    """One line for the user: the cause, and the remedy."""


def require_extra(extra: str) -> None:
    if not all(map(find_spec, _MODULES_OF_EXTRA[extra])):
        advice = " (or `local`, which adds `runwatch up`)" if extra == "server" else ""
        raise CommandError(
            f"This needs the extra `{extra}`{advice}. In runwatch's checkout, run: pip install '.[{extra}]'"
        )
