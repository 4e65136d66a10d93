"""Rounds counted by how many drafts they accepted, and the rates that follow."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from specjax.generation.results import Result

_SHORTEST_BUCKET = 64
_NEARLY = 0.9


class Round(NamedTuple):
    """`is_cut` if an accepted draft ended the text. `prefix` counts the tokens before it."""

    accepted: int
    is_cut: bool
    prefix: int


@dataclasses.dataclass(frozen=True)
class Counts:
    """At index a, the rounds that accepted a drafts. An estimate's are fractions.

    Attributes:
        closed: Those that then had a correction or a bonus token.
        cut: Those whose text ended there. They say nothing of the next position.
    """

    closed: tuple[float, ...]
    cut: tuple[float, ...]

    @classmethod
    def of(cls, rounds: Iterable[Round], k: int) -> Self:
        found = collections.Counter((each.is_cut, each.accepted) for each in rounds)
        closed, cut = (tuple(found[is_cut, a] for a in range(k + 1)) for is_cut in (False, True))
        return cls(closed, cut)

    @property
    def histogram(self) -> tuple[float, ...]:
        return tuple(map(sum, zip(self.closed, self.cut, strict=True)))

    @property
    def rounds(self) -> float:
        return sum(self.histogram)

    @property
    def tokens(self) -> float:
        return sum(a * n for a, n in enumerate(self.histogram)) + sum(self.closed)

    @property
    def acceptance(self) -> tuple[float | None, ...]:
        """For each position, the share accepted of the rounds that reached it; None if none did.

        A position that was reached and not drafted counts as rejected.
        """
        passed = [*itertools.accumulate(self.histogram[:0:-1])][::-1]
        pairs = zip(passed, self.closed, strict=False)
        return tuple(yes / (yes + no) if yes + no else None for yes, no in pairs)


def rounds_of(result: Result) -> Iterator[Round]:
    prefix = result.manifest.prompt_length
    for each in result.trace:
        is_cut = each.terminal is None
        yield Round(each.committed - (not is_cut), is_cut, prefix)
        prefix += each.committed


def are_chains(results: Sequence[Result], k: int) -> bool:
    """Whether the rounds drafted about k each. One near the end of a text may draft fewer."""
    least = most = 0
    for result in results:
        end = result.manifest.prompt_length + len(result.tokens)
        least += sum(min(k, end - each.prefix) for each in rounds_of(result))
        most += k * result.stats.rounds
    return _NEARLY * least <= sum(result.stats.proposed for result in results) <= most


def by_policy(results: Sequence[Result], k: int) -> dict[str, Counts]:
    groups: dict[tuple[float, str], list[Round]] = collections.defaultdict(list)
    for result in results:
        temperature, settings = result.manifest.temperature, result.manifest.settings
        name = ", ".join([f"temperature={temperature:g}" if temperature else "greedy", *settings])
        groups[temperature, name] += rounds_of(result)
    return {name: Counts.of(rounds, k) for (_, name), rounds in sorted(groups.items())}


def by_prefix(rounds: Iterable[Round], k: int) -> dict[str, Counts]:
    """In buckets that double, such as "64-127"."""
    groups = collections.defaultdict(list)
    for each in rounds:
        groups[max(_SHORTEST_BUCKET, 1 << each.prefix.bit_length())].append(each)
    return {
        f"{0 if end == _SHORTEST_BUCKET else end // 2}-{end - 1}": Counts.of(groups[end], k)
        for end in sorted(groups)
    }
