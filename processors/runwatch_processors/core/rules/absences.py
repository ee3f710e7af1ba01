"""The jobs that a `no_run` rule expects.

Storage can measure only groups that have run, but the rule's `where` may also name groups that never have.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

from runwatch_processors.core.rules.rule import Rule, group_of, matches, subject_of


class Expected:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        keys = [key for key in rule.by if key in rule.where]
        # Each pattern is a separate expected job, unless its key is not in `by`.
        self._subjects = [subject_of(keys, patterns) for patterns in product(*(rule.where[key] for key in keys))]

    def with_members(self, groups: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
        """Yield each subject that the rule's `where` names, with the groups that match it."""
        values = {subject: group_of(subject) for subject in groups}
        for subject in self._subjects:
            where = {key: [pattern] for key, pattern in group_of(subject).items()}
            yield subject, [other for other, group in values.items() if self._fits(group, where)]

    def includes(self, subject: str) -> bool:
        """Whether the rule covers the subject. It may not, if the rule was edited after it raised the alert."""
        return subject in self._subjects or self._fits(group_of(subject), self._rule.where)

    def _fits(self, group: Mapping[str, str], where: Mapping[str, Sequence[str]]) -> bool:
        return tuple(group) == self._rule.by and all(
            any(matches(pattern, value) for pattern in where.get(key, ["*"])) for key, value in group.items()
        )
