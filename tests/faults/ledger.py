"""What runwatch has acknowledged, and so what it must show. It is worked out here, with none of runwatch's logic."""

from collections import Counter, defaultdict
from decimal import Decimal

from runwatch._model.events import End, Log, Start
from tests.support.builders import fresh_name

TOKEN_LIMIT = 2500
RULES = [
    {"name": "failure_rate", "enabled": False},
    {"name": "failed", "when": "run_failed", "where": {"agent": "load*"}},
    {"name": "greedy", "when": "run_tokens", "above": TOKEN_LIMIT, "where": {"agent": "load*"}},
    {"name": "in_use", "when": "tokens", "above": 1, "window": "7d", "where": {"agent": "load*"}},
]
_USD_PER_TOKEN = Decimal("0.15") / 10**6


class Ledger:
    """It is read when every living run has ended, so a run without an end is one that was abandoned."""

    def __init__(self):
        self.agent = f"load_{fresh_name()}"
        self.spans = {}  # (run, span) to status
        self.calls = {}  # (run, span) to input tokens
        self.logs = set()
        self.poison = {}  # to how often it was sent: a bad line has no id by which a repeat could be known
        self.sdk_runs = set()
        self._statuses = {}

    def acknowledge(self, events):
        for event in events:
            if isinstance(event, Log):
                self.logs.add((event.run_id, event.message))
            elif isinstance(event, Start):
                self.spans.setdefault((event.run_id, event.span_id), "lost")
                self._statuses.setdefault(event.run_id, "lost")
            elif isinstance(event, End):
                self.spans[event.run_id, event.span_id] = event.status
                if event.llm:
                    self.calls[event.run_id, event.span_id] = event.llm.usage.input_tokens
                if not event.parent_id:
                    self._statuses[event.run_id] = event.status

    def runs(self):
        """Each as (id, status, spans, tokens, cost)."""
        spans, tokens = Counter(run_id for run_id, _ in self.spans), defaultdict(int)
        for (run_id, _), count in self.calls.items():
            tokens[run_id] += count
        return [
            (run_id, status, spans[run_id], tokens[run_id], tokens[run_id] * _USD_PER_TOKEN)
            for run_id, status in self._statuses.items()
        ]

    def alerts(self):
        """Each as (rule, run, state)."""
        alerts = [("in_use", "", "firing")]
        for run_id, status, _, tokens, _ in self.runs():
            alerts += [("run_lost", run_id, "firing")] * (status == "lost")
            alerts += [("failed", run_id, "firing")] * (status == "failed")
            alerts += [("greedy", run_id, "resolved")] * (tokens > TOKEN_LIMIT)
        return alerts
