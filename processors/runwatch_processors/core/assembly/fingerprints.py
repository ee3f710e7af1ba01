"""Fingerprints by which the loop rule recognizes identical calls. Zero means that a call's content is unknown."""

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from runwatch._model.messages import Json, as_messages, as_reply, parsed
from runwatch_processors.core.rows import Span

_OPENING_CHARS = 200
_MAX_SYSTEM_MESSAGES = _MAX_RESULTS = 8
_split = msgspec.json.Decoder(list[Raw]).decode
_canonical = msgspec.json.Encoder(order="sorted").encode


def add_fingerprint(span: Span) -> None:
    if not span.input and not span.output:
        return
    # The error's message is left out, because it often holds the id of the request.
    result = (span.error_type, span.error_class) if span.status == "failed" else span.output
    if span.kind == "tool":
        span.fingerprint = _hash(span.name, span.input, *(result if isinstance(result, tuple) else [result]))
        return
    try:
        messages = _split(span.input)
    except (msgspec.DecodeError, RecursionError):
        messages = []
    opening = _opening(messages) if messages else span.input[:_OPENING_CHARS]
    span.conversation, span.prompt_chars = _hash(opening), len(span.input)
    if requested := _requested_tools(span.output):
        # The prompt grows and the ids change on every turn, so only the latest tool results and the requested tools are
        # hashed.
        span.fingerprint = _hash(str(span.conversation), _canonical([_last_results(messages), requested]))
    else:
        span.fingerprint = _hash(str(span.conversation), bytes(messages[-1]) if messages else span.input, str(result))


def _opening(messages: list[Raw]) -> bytes:
    """Return the messages up to and including the first non-system one. They identify the conversation."""
    head = []
    for message in messages[:_MAX_SYSTEM_MESSAGES]:
        head.append(text := bytes(message))
        if b'"system"' not in text and b'"developer"' not in text:
            return b"".join(head)
    return head[0]


def _requested_tools(output: str) -> list[Json]:
    if "tool" not in output and "function" not in output:
        return []
    parts = (part for message in as_reply(parsed(output)) for part in message["parts"])
    return [(part.get("name"), part.get("arguments")) for part in parts if part.get("type") == "tool_call"]


def _last_results(messages: list[Raw]) -> list[Json]:
    results: list[Json] = []
    for raw in reversed(messages[-_MAX_RESULTS:]):
        parts = [part for message in as_messages(parsed(bytes(raw).decode()), "user") for part in message["parts"]]
        if not (found := [part.get("response") for part in parts if part.get("type") == "tool_call_response"]):
            break
        results += found
    return results


def _hash(*parts: str | bytes) -> int:
    joined = b"\0".join([part if isinstance(part, bytes) else part.encode() for part in parts])
    return xxh3_64_intdigest(joined) >> 8 or 1
