"""What a rule is."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, get_args

import msgspec
from msgspec import Struct, field

from runwatch_processors.core.rows import RunRow

WindowKind = Literal["failure_rate", "cost_usd", "tokens", "latency_p95", "no_run"]
RunKind = Literal["run_lost", "run_failed", "run_partial", "run_loop", "run_cost_usd", "run_tokens", "step_stalled"]
WINDOW_KINDS: tuple[str, ...] = get_args(WindowKind)
RUN_KINDS: tuple[str, ...] = get_args(RunKind)
RUN_FIELDS = ("agent", "environment")


class Rule(Struct, frozen=True, kw_only=True):
    name: str
    when: WindowKind | RunKind | Literal["run_budget"]
    above: float = 0  # If the threshold is a duration, it is in seconds.
    window_s: float = 0
    min_runs: int = 1
    # For every key, a run must match at least one of the patterns.
    where: dict[str, list[str]] = field(default_factory=dict)
    by: tuple[str, ...] = RUN_FIELDS
    notify: tuple[str, ...] = ()

    @property
    def is_windowed(self) -> bool:
        return self.when in WINDOW_KINDS

    @property
    def label_keys(self) -> list[str]:
        """The keys of `where` and `by` that are read as the names of labels."""
        return [key for key in dict.fromkeys((*self.where, *self.by)) if key not in RUN_FIELDS]

    def covers(self, run: RunRow) -> bool:
        return all(
            any(matches(pattern, value_of(run, key)) for pattern in patterns) for key, patterns in self.where.items()
        )


DEFAULT_RULES = (
    Rule(name="run_lost", when="run_lost"),
    Rule(name="run_loop", when="run_loop", above=5),
    Rule(name="failure_rate", when="failure_rate", above=0.2, window_s=900, min_runs=5),
    Rule(name="run_budget", when="run_budget"),
)


def value_of(run: RunRow, key: str) -> str:
    return run.agent if key == "agent" else run.environment if key == "environment" else run.labels.get(key, "")


def subject_of(keys: Iterable[str], values: Iterable[str]) -> str:
    """Return the subject of an alert about a group: the group's keys and values as a JSON object."""
    return msgspec.json.encode(dict(zip(keys, values, strict=True))).decode()


def group_of(subject: str) -> dict[str, str]:
    return msgspec.json.decode(subject, type=dict[str, str])


def matches(pattern: str, text: str) -> bool:
    """Whether the whole text matches the pattern, in which `*` matches any text and nothing else is special."""
    return _compiled(pattern).fullmatch(text) is not None


@lru_cache(1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
