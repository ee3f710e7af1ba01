"""Where a run's time and money went."""

from collections import defaultdict
from decimal import Decimal

from msgspec import Struct

from runwatch_processors.analysis.tree import Tree
from runwatch_processors.core.rows import Span

_SHOWN = 3


class TimeShare(Struct):
    """The time spent in spans of one name, excluding their children. `span_id` is the span that took the most."""

    name: str
    span_id: str
    spans: int
    duration_ms: float
    share: float


class CostShare(Struct):
    """The cost of one model's calls in steps of one name. `span_id` is the most expensive call."""

    model: str
    step: str
    span_id: str
    calls: int
    cost_usd: Decimal
    share: float


def time_shares(tree: Tree) -> list[TimeShare]:
    by_name: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for span in tree.spans.values():
        if own_us := _own_us(tree, span):
            by_name[_owner(tree, span).name].append((own_us, _owner(tree, span).span_id))
    totals = {name: sum(own_us for own_us, _ in times) for name, times in by_name.items()}
    whole = sum(totals.values())
    return [
        TimeShare(
            name, max(by_name[name])[1], len({span_id for _, span_id in by_name[name]}), total / 1000, total / whole
        )
        for name, total in sorted(totals.items(), key=lambda item: -item[1])[:_SHOWN]
    ]


def cost_shares(tree: Tree) -> list[CostShare]:
    groups: defaultdict[tuple[str, str], list[tuple[Decimal, str]]] = defaultdict(list)
    for span in tree.spans.values():
        if span.cost_usd and span.span_id in tree.calls:
            step = tree.parent(span)
            while step is not None and step.kind == "llm":
                step = tree.parent(step)
            groups[span.model, step.name if step else ""].append((span.cost_usd, span.span_id))
    totals = {key: sum((cost for cost, _ in calls), Decimal(0)) for key, calls in groups.items()}
    whole = sum(totals.values())
    return [
        CostShare(*key, max(groups[key])[1], len(groups[key]), total, float(total / whole))
        for key, total in sorted(totals.items(), key=lambda item: -item[1])[:_SHOWN]
    ]


def _owner(tree: Tree, span: Span) -> Span:
    """Return the span that this span's time counts towards. A request counts towards the call that made it."""
    parent = tree.parent(span)
    return parent if span.kind == "http" and parent is not None and parent.kind in ("llm", "tool") else span


def _own_us(tree: Tree, span: Span) -> int:
    end_us, covered_to, own_us = tree.end_us(span), span.started_us, 0
    for child in tree.children(span):
        own_us += max(min(child.started_us, end_us) - covered_to, 0)
        covered_to = max(covered_to, tree.end_us(child))
    return own_us + max(end_us - covered_to, 0)
