"""Exceptions as the `error` of a span."""

from collections.abc import Iterator

from runwatch._events import Error
from runwatch._values import capture_text

_MAX_MESSAGE_BYTES = 64 * 2**10
_MAX_CHAIN = 16


def describe(exception: BaseException) -> Error:
    import traceback  # slow to import

    error_type, message = identity(exception)
    return Error(
        type=error_type,
        message=message,
        traceback=capture_text("".join(traceback.format_exception(exception))),
        http_status=next(filter(None, map(_http_status, chain(exception))), None),
    )


def identity(exception: BaseException) -> tuple[str, str]:
    """Enough to know an exception again higher up, without keeping it and its frames alive."""
    return type(exception).__name__, capture_text(exception, _MAX_MESSAGE_BYTES)


def identity_of_status(status: int | None) -> tuple[str, str]:
    """A client raises its own exception some time after an error's reply. The status is what the two share."""
    return "HTTP status", str(status)


def chain(exception: BaseException) -> Iterator[BaseException]:
    """The exception, then what led to it."""
    link: BaseException | None = exception
    for _ in range(_MAX_CHAIN):
        if link is None:
            return
        yield link
        link = link.exceptions[0] if isinstance(link, BaseExceptionGroup) else link.__cause__ or link.__context__


def _http_status(exception: BaseException) -> int | None:
    try:
        for holder in (exception, getattr(exception, "response", None)):
            for name in ("status_code", "status", "code"):
                status = getattr(holder, name, None)
                if isinstance(status, int) and 400 <= status < 600:
                    return int(status)
    except Exception:  # these may be properties of the host's
        pass
    return None
