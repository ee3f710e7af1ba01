"""Parses the timestamps of a log, in any common format."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo

from dateutil import parser

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY_OR_MONTH_FIRST = re.compile(r"(?<![\d:./-])\d{1,2}([/.-])\d{1,2}\1\d{2}(\d{2})?(?!\d)")
_LONGEST = 80


class AmbiguousDate(Exception):
    """A date can be read in two ways.

    This stops the import: a guess would put runs on the wrong days, and skipping such dates would lose some runs and
    not others.
    """


class Timestamps:
    def __init__(self, zone: tzinfo | None, date_order: str | None) -> None:
        """`zone` is None for this machine's time zone. `date_order` is "dmy", "mdy" or None."""
        self._zone = zone
        self._date_order = date_order

    def read(self, value: object) -> datetime:
        """Parse a timestamp, leaving it naive if it has no zone. Raises ValueError or AmbiguousDate."""
        text = str(value).strip()
        try:
            written = _from_epoch(text) if re.fullmatch(r"\d{9,19}(\.\d+)?", text) else self._from_text(text)
            written.utcoffset()  # raises for an offset that no zone has
        except (ArithmeticError, ValueError):
            raise ValueError(text[:_LONGEST]) from None
        if not 1971 <= written.year < 2100:
            raise ValueError(text[:_LONGEST])
        return written

    def microseconds(self, written: datetime, not_before_us: int = 0) -> int:
        """Return the time in microseconds since the epoch.

        In the hour that repeats when summer time ends, a time that would go backwards from `not_before_us` is read as
        its second occurrence.
        """
        first, second = (self._microseconds(written.replace(fold=fold)) for fold in (0, 1))
        return second if first < not_before_us - 60 * 10**6 and second > first else first

    def _microseconds(self, written: datetime) -> int:
        if written.tzinfo is None:
            written = written.replace(tzinfo=self._zone) if self._zone else written.astimezone()
        return (written - _EPOCH) // timedelta(microseconds=1)

    def _from_text(self, text: str) -> datetime:
        with suppress(ValueError):
            return datetime.fromisoformat(text.upper())
        if len(text) > _LONGEST:
            raise ValueError(text[:_LONGEST])
        day_first = False
        if _DAY_OR_MONTH_FIRST.search(text):
            if self._date_order is None and _parse(text, day_first=True) != _parse(text, day_first=False):
                raise AmbiguousDate(f"the date in {text!r} can be read two ways. Pass --dates dmy or --dates mdy.")
            day_first = self._date_order == "dmy"
        return _parse(text, day_first=day_first)


def _parse(text: str, *, day_first: bool) -> datetime:
    # The parser fills in missing fields from the default, so parsing with two defaults reveals an incomplete date.
    one, other = (
        parser.parse(text, dayfirst=day_first, default=default, tzinfos=_zone_named)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
    )
    if one != other:
        raise ValueError(text)
    return one


def _zone_named(name: str | None, offset_s: int | None) -> int | None:
    if name and offset_s is None:
        raise ValueError(f"{name} is the name of several zones")
    return offset_s


def _from_epoch(text: str) -> datetime:
    """Parse an epoch time in seconds, milliseconds, microseconds or nanoseconds.

    The number of digits gives the unit, since only one unit puts the time in these decades.
    """
    whole, _, fraction = text.partition(".")
    digits_of_seconds = (len(whole) - 8) % 3 + 8
    return _EPOCH + timedelta(microseconds=int((whole + fraction).ljust(20, "0")[: digits_of_seconds + 6]))
