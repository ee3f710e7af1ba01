"""Assigns a class to an error.

The HTTP status is considered first, then the names of the exception's class, its bases and its causes. The message is
read only if there is no type, or if the type is one in which a provider or a client reports an error. Any other message
is in the program's own words: "no such table: rate_limits" is not a rate limit. With no evidence, the class is `other`.
"""

import re

from runwatch._model.events import Error
from runwatch_processors.core.error_types import LONGEST_NAME, carries_a_report, class_of_type, short_name

# With these error classes the provider answered with an error, so it charged nothing.
REFUSALS = frozenset({"rate_limit", "auth", "bad_request", "context_length", "server_error"})

_SEARCHED_CHARS = 2000
_SEARCHED_CLASSES = 64

_BY_STATUS = {401: "auth", 403: "auth", 407: "auth", 408: "timeout", 429: "rate_limit", 504: "timeout"}
# These 4xx statuses do not mean that the request was wrong, and a retry may well succeed.
_UNTELLING_STATUSES = frozenset({402, 409, 423, 424, 425, 498, 499})


def _phrases(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that matches whole words only, and not part of a path, an option or a longer identifier."""
    return re.compile(rf"(?<![\w/-])(?:{pattern})(?![\w/=-]|\.\w)", re.IGNORECASE)


# Gemini uses OpenAI's "exceeded your current quota" for a per-minute rate limit. Its message goes on to link to the
# page on rate limits, which the lookahead excludes.
OUT_OF_QUOTA = _phrases(
    r"insufficient[ _](quota|balance|credits?|funds)|credit balance is too low|requires more credits|payment required"
    r"|billing_error|ModelQuotaExceededError|exceeded your current quota(?!(?s:.*)(rate-limits|retry in))"
)
_TOO_LONG = _phrases(
    r"context_length_exceeded|maximum context length|(prompt|input) is too long|exceeds the maximum number of tokens"
    r"|exceeds? (the |this )?(model's |available |maximum )*context (length|window|size|limit)"
    r"|context (length|window) (is |was )?exceeded"
)
_BAD_KEY = _phrases(
    r"(invalid|incorrect|missing|expired)[ _](x-)?api[ _-]key|api[ _-]key[ _](is )?(not valid|invalid|expired|missing)"
    r"|missing credentials|api_key client option must be set|invalid_auth|invalid_grant|token (has |is )?expired"
)
_RATE_LIMITED = _phrases(
    r"rate[ _-]?limit(ed|[ _](exceeded|reached|error|hit))|(hit|exceeded?|reached) (\w+ ){0,3}rate limit|^rate limit$"
    r"|too many requests|quota exceeded|exceeded your current quota"
)
_BY_MESSAGE = (
    ("context_length", _TOO_LONG),
    ("rate_limit", _RATE_LIMITED),
    ("rate_limit", OUT_OF_QUOTA),
    ("auth", _BAD_KEY),
    ("auth", _phrases(r"^(unauthori[sz]ed|forbidden)$|authentication (failed|error|required)|invalid credentials")),
    (
        "timeout",
        _phrases(
            r"timed[ -]out|^timeout$|(request|read|connect|connection|gateway) timeout$|deadline exceeded|ETIMEDOUT"
            r"|timeout (after|while|waiting|(of \S+ )?(exceeded|expired))"
        ),
    ),
    (
        "network",
        _phrases(
            r"connection (refused|reset|error|aborted)|name or service not known|failure in name resolution"
            r"|network is unreachable|cannot connect to (api|host)|ECONNREFUSED|ECONNRESET|ENOTFOUND|EAI_AGAIN"
        ),
    ),
    ("bad_request", _phrases(r"bad request|invalid_request(_error)?")),
    (
        "server_error",
        _phrases(
            r"internal server error|service unavailable|bad gateway|^overloaded$|overloaded_error"
            r"|(model|server|engine) is (currently )?overloaded|server had an error"
        ),
    ),
)
# The classes to which a message may refine the class given by the status or type. This is needed because providers
# refuse many things with a plain 400.
_NARROWER = {
    "bad_request": (("context_length", _TOO_LONG), ("auth", _BAD_KEY), ("rate_limit", OUT_OF_QUOTA)),
    "server_error": (("context_length", _TOO_LONG),),
    "other": (("rate_limit", OUT_OF_QUOTA),),
}
# A number is a status only where the text says so: "row 429 is empty" is no rate limit.
_STATUS_IN_MESSAGE = re.compile(
    r"(?:\berror code:|(?<!exit )\bstatus[ _]?code|\bhttp(?:/[\d.]+| error| status)?"
    r"|(?:with|returned|response) status|(?:client|server|api) error)\W{1,3}([45]\d\d)\b(?![./]\w)"
    r"|\b([45]\d\d):? (?:(?:client|server) error|bad request|unauthori[sz]ed|payment required|forbidden|not found"
    r"|request timeout|unprocessable|too many requests|internal server error|bad gateway|service unavailable"
    r"|gateway time-?out|(?-i:INVALID_ARGUMENT|UNAUTHENTICATED|PERMISSION_DENIED|NOT_FOUND|RESOURCE_EXHAUSTED"
    r"|INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED))\b",
    re.IGNORECASE,
)
# In logs and in OpenTelemetry's status, the type is in the message: `KeyError: 'timeout'` or `KeyError('timeout')`.
_TYPE_IN_MESSAGE = re.compile(r"((?:\w+\.)*[A-Z]\w*(?:Error|Exception))(?:: |\(|$)")
_AWS_CODE = re.compile(r"An error occurred \((\w{1,100})\) when calling")


def classify(error: Error) -> str:
    message = error.message[:_SEARCHED_CHARS].strip()
    names = _type_names(error, message)
    is_readable = not names or carries_a_report(names[0])
    # Its base class would make it a network error, but the pipe may lead to a process.
    if names and short_name(names[0]) == "BrokenPipeError":
        return "other"
    by_type = next(filter(None, map(class_of_type, names)), None)
    if by_type is None and is_readable and (code := _AWS_CODE.search(message)):
        by_type = class_of_type(f"botocore.{code[1][0].upper()}{code[1][1:]}")
    status = error.http_status
    if _of_status(status) is None and is_readable and by_type in (None, "bad_request"):
        status = _status_in(message)
    if status == 403 and _RATE_LIMITED.search(message):  # GitHub and Google report rate limits with a 403.
        return "rate_limit"
    by_status = _of_status(status)
    if by_status in ("bad_request", "other") and by_type in ("context_length", "rate_limit", "auth"):
        return by_type  # AWS throttles with a 400
    if found := by_status or by_type:
        return _first_match(_NARROWER.get(found, ()), message) or found
    return (is_readable and _first_match(_BY_MESSAGE, message.rstrip("."))) or "other"


def _type_names(error: Error, message: str) -> list[str]:
    """Return the names of the error's types, the most specific first."""
    if error.classes:
        names = error.classes[:_SEARCHED_CLASSES]
        if error.type != names[0].rpartition(".")[2]:  # the SDK may give a type of its own, as for a timeout
            names = [error.type, *names]
    elif error.type and error.type != "_OTHER":  # `_OTHER` is OpenTelemetry's value for an unknown type.
        names = [error.type]
    else:
        names = [found[1]] if (found := _TYPE_IN_MESSAGE.match(message[:LONGEST_NAME])) else []
    return [name[:LONGEST_NAME] for name in names if name]


def _of_status(status: int | None) -> str | None:
    if status is None or not 400 <= status < 600:
        return None
    if status in _UNTELLING_STATUSES:
        return "other"
    return _BY_STATUS.get(status, "bad_request" if status < 500 else "server_error")


def _status_in(message: str) -> int | None:
    found = _STATUS_IN_MESSAGE.search(message)
    return int(found[1] or found[2]) if found else None


def _first_match(patterns: tuple[tuple[str, re.Pattern[str]], ...], text: str) -> str | None:
    return next((error_class for error_class, pattern in patterns if pattern.search(text)), None)
