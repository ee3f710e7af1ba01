"""What a run's spans say about the run: its agent, session, labels and so on. The outermost span that says wins."""

from collections.abc import Mapping
from operator import attrgetter

from runwatch_processors.core.rows import Span

_FIELDS = ("agent", "service", "session_id", "user_id", "environment", "version", "parent_run_id", "trace_id")

_values_of = attrgetter(*_FIELDS)

_Standing = tuple[bool, bool, int, int, str]


class Claims:
    def __init__(self, spans: Mapping[str, Span]) -> None:
        self._spans = spans
        self._fields: dict[str, tuple[_Standing, str]] = {}
        self._labels: dict[str, tuple[_Standing, str]] = {}

    def field(self, name: str) -> str:
        return self._fields[name][1] if name in self._fields else ""

    def labels(self) -> dict[str, str]:
        return {name: value for name, (_, value) in sorted(self._labels.items())}

    def add(self, span: Span, replaced: Span | None) -> None:
        if replaced is not None and self._has_won(replaced):
            self._fields, self._labels = {}, {}
            for other in self._spans.values():
                self._enter(other)
        else:
            self._enter(span)

    def _has_won(self, span: Span) -> bool:
        claims = (*self._fields.values(), *self._labels.values())
        return any(standing[-1] == span.span_id for standing, _ in claims)

    def _enter(self, span: Span) -> None:
        # A span that holds another starts no later and ends no sooner.
        standing = bool(span.parent_id), span.kind != "agent", span.started_us, -(span.ended_us or 2**63), span.span_id
        for name, value in zip(_FIELDS, _values_of(span), strict=True):
            if value:
                _claim(self._fields, name, (standing, value))
        for name, value in span.labels.items():
            _claim(self._labels, name, (standing, value))


def _claim(claims: dict[str, tuple[_Standing, str]], name: str, claim: tuple[_Standing, str]) -> None:
    if name not in claims or claim < claims[name]:
        claims[name] = claim
