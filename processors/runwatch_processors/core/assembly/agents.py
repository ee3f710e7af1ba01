"""Which agent each call of a run belongs to, and which agent spans must themselves be counted as calls.

An agent span's usage is nearly always the sum of the calls beneath it, and must not be counted again. A hosted agent's
calls have no spans, so its own usage is the only record of them.
"""

from collections import defaultdict
from collections.abc import Mapping

from runwatch_processors.core.assembly.timeline import Timeline, lasts_through
from runwatch_processors.core.rows import Span


def needs_index(span: Span) -> bool:
    """Whether this span requires an `Agents` index.

    Most runs need none: they have one agent, at the root, with no usage of its own.
    """
    return span.kind == "agent" and (bool(span.parent_id) or span.is_metered)


class Agents:
    def __init__(self, spans: Mapping[str, Span]) -> None:
        self._spans = spans
        self._children: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._nearest: dict[str, str] = {}  # for each span, the id of the nearest agent above it
        # These agents have usage reported beneath them, so their own usage is only a sum.
        self._summing: set[str] = set()
        # These hold the model spans that have usage, and the agent spans that have usage.
        self._calls, self._hosted = Timeline(), Timeline()

    def sub_agent(self, span: Span) -> str:
        """Return the name of the agent that made the call. It is empty if that agent is the root, or there is none."""
        agent = span if span.kind == "agent" else self._spans.get(self._nearest.get(span.span_id, ""))
        return agent.name if agent is not None and agent.parent_id else ""

    def is_call(self, agent: Span) -> bool:
        if not agent.is_metered or agent.span_id in self._summing:
            return False
        # Another instrumentation may report the same calls beside the agent's span rather than beneath it.
        output_tokens: defaultdict[str, int] = defaultdict(int)
        for call in map(self._spans.__getitem__, self._calls.overlapping(agent)):
            if lasts_through(agent, call):
                output_tokens[call.source] += call.output_tokens or 0
        return agent.output_tokens not in output_tokens.values()

    def add(self, span: Span) -> list[str]:
        """Returns the ids of the spans for which `sub_agent` or `is_call` may now answer differently."""
        self._children[span.parent_id][span.span_id] = None
        changed: list[str] = []
        if span.is_metered and span.ended_us is not None:
            (self._hosted if span.kind == "agent" else self._calls).add(span)
            changed += () if span.kind == "agent" else self._hosted.overlapping(span)
        self._place(span, changed)
        waiting = list(self._children.get(span.span_id, ()))
        while waiting:
            child = self._spans[waiting.pop()]
            # An agent's name may have changed too, so all of its calls are looked at again.
            has_changed = self._place(child, changed) or span.kind == "agent"
            if has_changed and child.kind != "agent" and child is not span:
                waiting += self._children.get(child.span_id, ())
        return changed

    def _place(self, span: Span, changed: list[str]) -> bool:
        """Returns whether the span's nearest agent has changed."""
        parent, before = self._spans.get(span.parent_id), self._nearest.get(span.span_id, "")
        is_below_agent = parent is not None and parent.kind == "agent"
        agent_id = span.parent_id if is_below_agent else self._nearest.get(span.parent_id, "")
        self._nearest[span.span_id] = agent_id
        if span.kind == "llm" or span.is_metered:
            changed.append(span.span_id)
        if span.is_metered or span.span_id in self._summing:
            while agent_id and agent_id not in self._summing:
                self._summing.add(agent_id)
                changed.append(agent_id)
                agent_id = self._nearest.get(agent_id, "")
        return self._nearest[span.span_id] != before
