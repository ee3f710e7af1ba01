"""The classes of error, in plain words."""

import re
from typing import NamedTuple

from runwatch_processors.core import wording
from runwatch_processors.core.error_classes import OUT_OF_QUOTA
from runwatch_processors.core.error_types import LONGEST_NAME, short_name
from runwatch_processors.core.rows import MESSAGE_CHARS, Span


class Cause(NamedTuple):
    title: str
    clause: str  # This completes a sentence that begins with "it".
    advice: str


CAUSES = {
    "rate_limit": Cause("Rate limit", "hit a rate limit", "Retry with backoff, send less at once, or raise the quota."),
    "auth": Cause(
        "Credentials refused",
        "had its credentials refused",
        "Check that the key is set where the agent runs, has not expired, and may make this call.",
    ),
    "bad_request": Cause(
        "Malformed prompt or request",
        "sent a malformed prompt or request",
        "The same request will fail again. The response usually names the field that is wrong.",
    ),
    "context_length": Cause(
        "Context too long",
        "sent more context than the model takes",
        "Trim the history or the tool results, or use a model with a longer context.",
    ),
    "timeout": Cause("Timeout", "timed out", "Retry, ask for less in one call, or allow it more time."),
    "server_error": Cause("Server error", "got a server error", "The fault is at the other end. Retry with backoff."),
    "network": Cause("Network error", "lost or could not make a connection", "Check the address, DNS and any proxy."),
    "lost": Cause(
        "Killed or cut off",
        "was killed or cut off",
        "Look for an out-of-memory kill, a deploy, a scheduler's time limit or a machine that went to sleep.",
    ),
}
_NO_QUOTA = Cause("Out of quota", "ran out of quota", "Retrying will not help. Check the plan, credit and billing.")
_NOT_FOUND = Cause(
    "Not found",
    "asked for something that was not found",
    "Check the model's name or the URL, and that this key has access to it.",
)
_EXITED = Cause("Non-zero exit", "exited with an error", "")
_NO_CREDENTIALS = Cause("No credentials", "found no credentials", "Check that they are set where the agent runs.")
_BAD_CERTIFICATE = Cause(
    "Certificate refused",
    "could not verify a certificate",
    "Retrying will not help. Check the server's certificate, the trusted authorities and any proxy.",
)
# For each error class, a pattern and a more specific cause, for errors that the class's usual wording would
# misdescribe. The pattern is matched against the error's type followed by its message.
_NARROWER = {
    "rate_limit": (OUT_OF_QUOTA, _NO_QUOTA),
    "auth": (
        re.compile(r"^\S*\b((No|Partial|Default)Credentials|NoAuthToken|AI_LoadAPIKey|OpenAI)Error "),
        _NO_CREDENTIALS,
    ),
    "bad_request": (
        re.compile(
            r"^\S*not_?found(_?error|exception)? |^\S* not found|\bmodel_not_found\b|\b404 (client|not)"
            r"|\b(code|status|http|error)\W{0,3}404\b|\bmodels?\W+(\S+ )?(does not exist|(is |was )?not found)",
            re.IGNORECASE,
        ),
        _NOT_FOUND,
    ),
    "network": (re.compile(r"^\S*Cert(Verification|ificate)Error |\bCERTIFICATE_VERIFY_FAILED\b"), _BAD_CERTIFICATE),
    "other": (re.compile(r"^ExitStatus "), _EXITED),
}


def cause_of(error_class: str, error_type: str = "", message: str = "") -> Cause:
    if error_class in _NARROWER:
        pattern, narrower = _NARROWER[error_class]
        if pattern.search(f"{short_name(error_type)[:LONGEST_NAME]} {message[:MESSAGE_CHARS]}"):
            return narrower
    name = wording.brief(error_type)
    return CAUSES.get(error_class) or Cause(name or "Error", f"raised {name or 'an error'}", "")


def clause_of(span: Span) -> str:
    return cause_of(span.error_class, span.error_type, span.error_message).clause
