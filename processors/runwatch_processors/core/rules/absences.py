"""What a `no_run` rule waits for. Storage can measure only the groups that have run, and its `where` names others."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

from runwatch_processors.core.rules.rule import Rule, group_of, matches, subject_of


class Expected:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        keys = [key for key in rule.by if key in rule.where]
        # Each pattern has to be met by itself, unless `by` lumps them together.
        self._subjects = [subject_of(keys, patterns) for patterns in product(*(rule.where[key] for key in keys))]

    def with_members(self, groups: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
        """Each subject that `where` names, and those of the groups that fall under it."""
        values = {subject: group_of(subject) for subject in groups}
        for subject in self._subjects:
            where = {key: [pattern] for key, pattern in group_of(subject).items()}
            yield subject, [other for other, group in values.items() if self._fits(group, where)]

    def includes(self, subject: str) -> bool:
        """False for the subject of an alert that the rule raised before it was edited."""
        return subject in self._subjects or self._fits(group_of(subject), self._rule.where)

    def _fits(self, group: Mapping[str, str], where: Mapping[str, Sequence[str]]) -> bool:
        return tuple(group) == self._rule.by and all(
            any(matches(pattern, value) for pattern in where.get(key, ["*"])) for key, value in group.items()
        )
