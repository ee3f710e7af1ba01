"""The model's reply behind an error in parsing or validating it.

Nothing records which text a parser was given. So this finds the last reply before the error, and claims no more.
"""

import re
from collections.abc import Mapping

from msgspec import Struct

from runwatch._model.messages import as_reply, first, parsed
from runwatch._model.wire import as_text
from runwatch_processors.analysis.diagnosis.frames import exceptions_in
from runwatch_processors.analysis.reports import Payloads
from runwatch_processors.analysis.tree import Tree
from runwatch_processors.core.error_types import short_name
from runwatch_processors.core.rows import Span

_PARSE_ERROR = re.compile(
    r"(JSONDecode|Decode|Scanner|Parser|\w*Parse|\w*Validation|ModelBehavior|LengthFinishReason|AI_NoObjectGenerated"
    r"|MultipleStructuredOutputs|Zod)Error|(OutputParser|InstructorRetry)Exception|UnexpectedModelBehavior"
    r"|OutputRetriesExceeded"
)
# These errors come from validating an outgoing request, not a reply.
_REQUEST_ERRORS = frozenset({"ParamValidationError", "RequestValidationError"})


class Reply(Struct):
    span_id: str
    model: str
    text: str


def reply_spans(tree: Tree, path: list[Span], payloads: Mapping[str, Payloads]) -> list[Span]:
    """Return the spans of the model call that preceded a parsing failure, or an empty list if there is none.

    `payloads` holds the payloads of the spans in `path`.
    """
    if not (path and _failed_to_parse(tree, path, payloads)) or (call := _last_call(tree, path[-1])) is None:
        return []
    # Several spans may describe the call, and not every one of them has its reply.
    return [span for span in (call, *tree.children(call)[-1:], tree.parent(call)) if span and span.kind == "llm"]


def last_reply(tree: Tree, path: list[Span], payloads: Mapping[str, Payloads]) -> Reply | None:
    """Return the model's last reply before a parsing failure, or None if there is none.

    `payloads` holds the payloads of the spans in `path` and of those that `reply_spans` returns.
    """
    spans = [span for span in reply_spans(tree, path, payloads) if span.span_id in payloads]
    replies = [Reply(span.span_id, span.model or span.name, _text(payloads[span.span_id].output)) for span in spans]
    # An empty reply is a common reason for such an error, but one that was not recorded is no evidence.
    recorded = [reply for reply in replies if payloads[reply.span_id].output]
    return max(recorded, key=lambda reply: bool(reply.text), default=None)


def _failed_to_parse(tree: Tree, path: list[Span], payloads: Mapping[str, Payloads]) -> bool:
    if tree.run.status != "failed" or tree.run.error_class != "other":
        return False
    raised = [f"{tree.run.error_type}: {tree.run.error_message}"]
    raised += exceptions_in(payloads.get(path[-1].span_id, Payloads()).traceback)
    for name, _, message in (line.partition(":") for line in raised):
        name = short_name(name)
        if (_PARSE_ERROR.fullmatch(name) and name not in _REQUEST_ERRORS) or (
            name == "SyntaxError" and "JSON" in message  # This is what JavaScript's JSON.parse throws.
        ):
            return True
    return False


def _last_call(tree: Tree, failed: Span) -> Span | None:
    """Return the model call whose reply the failed span most likely tried to parse, or None.

    This is the last call inside the failed span or, failing that, the call just before it in the nearest ancestor that
    has one. The result is None if a tool or request ended later, since that is the likelier source of the text. The
    search does not go above a tool, because a tool's input is its arguments.
    """
    if calls := [span for span in _beneath(tree, [failed]) if span.kind == "llm" and span.status == "ok"]:
        return max(calls, key=tree.end_us)
    if failed.kind == "llm":
        return failed
    inner, waiting = failed, [failed]
    while True:
        spans = _beneath(tree, waiting)
        sources = [span for span in spans if _is_source(tree, span) and tree.end_us(span) <= tree.end_us(failed)]
        if sources:
            last = max(sources, key=lambda span: (tree.end_us(span), span.kind == "llm"))
            return last if last.kind == "llm" else None
        if inner.kind == "tool" or (parent := tree.parent(inner)) is None:
            return None
        # Spans that ran in parallel with the failed span are another branch of the work, so they are skipped.
        before = [span for span in tree.children(parent) if tree.end_us(span) <= inner.started_us]
        inner, waiting = parent, [span for span in before if span is not inner]


def _is_source(tree: Tree, span: Span) -> bool:
    parent = tree.parent(span)
    is_part_of_a_call = span.kind == "http" and parent is not None and parent.kind == "llm"
    return span.status == "ok" and span.kind in ("llm", "tool", "http") and not is_part_of_a_call


def _beneath(tree: Tree, tops: list[Span]) -> list[Span]:
    """The spans and all their descendants."""
    spans = list(tops)
    for span in spans:
        spans += tree.children(span)
    return spans


def _text(output: str) -> str:
    """Return the reply's text or, if it has none, the arguments of the tool calls that it requests."""
    reply = parsed(output)
    is_messages = isinstance(reply, list) and all(first(message, "role") for message in reply)
    if not (reply and (is_messages or first(reply, "role", "choices", "candidates", "generations", "output"))):
        return output  # the program recorded the text itself
    parts = [part for message in as_reply(reply) for part in message["parts"]]
    words = "".join(as_text(first(part, "content")) for part in parts if first(part, "type") == "text")
    return words or "\n".join(as_text(first(part, "arguments")) for part in parts if first(part, "type") == "tool_call")
