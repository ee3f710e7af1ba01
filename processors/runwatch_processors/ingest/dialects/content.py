"""Converts payloads from span attributes into the form in which runwatch stores them."""

from typing import Literal

import msgspec
from msgspec import Raw, Struct

from runwatch._model.messages import Json, as_reply, as_system, parsed, split_request
from runwatch._model.wire import as_text


class _Part(Struct, gc=False, forbid_unknown_fields=True):
    type: Literal["text", "reasoning", "tool_call", "tool_call_response"]
    content: str = ""
    id: str | None = None
    name: str = ""
    arguments: dict[str, Raw] | None = None
    response: Raw = Raw()


class _Message(Struct, gc=False):
    role: Literal["system", "user", "assistant", "tool"]
    parts: list[_Part]


_decode_normal_form = msgspec.json.Decoder(list[_Message]).decode


def payload(value: Json, *, quotes_text: bool = False) -> Json:
    """Return the payload with the escapes in any JSON string decoded, so that a search for 内部 finds it."""
    if not isinstance(value, str):
        return value
    if quotes_text and value.startswith('"'):
        unquoted = parsed(f"[{value}]")
        return payload(unquoted[0]) if isinstance(unquoted, list) and len(unquoted) == 1 else value
    return as_text(parsed(value)) if "\\u" in value else value


def prompt(value: Json, instructions: Json) -> tuple[Json, dict[str, Json]]:
    """The messages of a model call, and any parameters that were wrapped up with them."""
    if instructions is None and _is_normal(value):
        return value, {}
    messages, rest = split_request(parsed(value))
    if not (messages and messages[0]["role"] == "system"):
        messages = as_system(parsed(instructions)) + messages
    return as_text(messages) if messages else None, rest


def reply(value: Json) -> Json:
    if _is_normal(value):
        return value
    messages = as_reply(parsed(value))
    return as_text(messages) if messages else None


def _is_normal(value: Json) -> bool:
    """Whether the messages are already in the stored form.

    Most libraries send that form, and checking for it is far cheaper than converting.
    """
    if not isinstance(value, str) or "\\u" in value:
        return False
    try:
        _decode_normal_form(value)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
