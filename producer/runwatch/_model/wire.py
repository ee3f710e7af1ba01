"""Events as bytes: one line of JSON each, never longer than a limit."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from runwatch._model.events import End, Event, Start

MAX_EVENT_BYTES = 8 * 2**20
_SHORTEST_CUT = 256

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


def as_text(value: object) -> str:
    """A payload as it is stored: text as it is, nothing as empty, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else _encode(value).decode()


def cut(text: str, keep: int) -> str:
    return text if len(text) <= keep else f"{text[:keep]}… [cut from {len(text):,} characters]"


def encode(event: Event, limit: int = MAX_EVENT_BYTES) -> bytes:
    """The event's line. Over `limit`, its longest values are cut, visibly, until it fits."""
    line = _encode(event)
    keep = limit
    while len(line) > limit:
        keep //= 2
        if keep < _SHORTEST_CUT:
            raise ValueError(f"the event has too many fields to fit in {limit:,} bytes")
        line = _encode(_shortened(event, keep))
    return line


def _shortened(record: msgspec.Struct, keep: int) -> msgspec.Struct:
    def value_cut(value: object) -> object:
        text = as_text(value)
        return value if len(text) <= keep else cut(text, keep)

    changes: dict[str, Any] = {}
    for name in record.__struct_fields__:
        value = getattr(record, name)
        if isinstance(value, msgspec.Struct):
            changes[name] = _shortened(value, keep)
        elif name == "events":
            changes[name] = [_shortened(item, keep) for item in value]
        elif name in ("attributes", "labels", "resource"):
            changes[name] = {cut(key, keep): value_cut(item) for key, item in value.items()}
        elif name == "plan":
            changes[name] = [cut(step, keep) for step in value]
        else:
            changes[name] = value_cut(value)
    return msgspec.structs.replace(record, **changes)


def in_packs(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive items, in lists of at most `limit` bytes. An item above the limit travels alone."""
    pack: list[T] = []
    size = 0
    for item in items:
        size += size_of(item)
        if pack and size > limit:
            yield pack
            pack, size = [], size_of(item)
        pack.append(item)
    if pack:
        yield pack


def as_end(start: Start, time_us: int) -> End:
    """Return an end event with the status `ok`, for a span of which only the start is known."""
    return End(**{**msgspec.structs.asdict(start), "time_us": time_us}, started_us=start.time_us)
