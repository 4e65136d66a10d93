"""This module counts rounds by how many drafts they accepted, and derives acceptance rates."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from specjax.generation.results import Result

_SHORTEST_BUCKET = 64
_LEAST_SHARE = 0.9  # of a whole chain's drafts, for the rounds to count as chains


class CountedRound(NamedTuple):
    """A `CountedRound` is what the ledger and the benchmark need to know of one round.

    Attributes:
        accepted: The number of its drafts that joined the text.
        is_cut: Whether an accepted draft ended the text, so that no token of the target's followed.
        prefix: The number of tokens before the round, with the prompt.
    """

    accepted: int
    is_cut: bool
    prefix: int


@dataclasses.dataclass(frozen=True)
class Counts:
    """`Counts` hold, at index a, the number of rounds that accepted a drafts.

    An estimate's counts are expectations, and so need not be whole numbers.

    Attributes:
        closed: The rounds that then ended with a correction or a bonus token.
        cut: The rounds whose text ended on the last accepted draft. They do not show whether the
            next draft would have been accepted.
    """

    closed: tuple[float, ...]
    cut: tuple[float, ...]

    @classmethod
    def of(cls, rounds: Iterable[CountedRound], k: int) -> Self:
        """Counts rounds that each had up to k drafts on a path."""
        found = collections.Counter((each.is_cut, each.accepted) for each in rounds)
        closed, cut = (tuple(found[is_cut, a] for a in range(k + 1)) for is_cut in (False, True))
        return cls(closed, cut)

    @property
    def histogram(self) -> tuple[float, ...]:
        """Returns the number of all rounds, closed or cut, by their accepted drafts."""
        return tuple(map(sum, zip(self.closed, self.cut, strict=True)))

    @property
    def rounds(self) -> float:
        """Returns the total number of rounds."""
        return sum(self.histogram)

    @property
    def tokens(self) -> float:
        """Returns the total number of tokens that the rounds added to their texts."""
        return sum(a * n for a, n in enumerate(self.histogram)) + sum(self.closed)

    @property
    def acceptance(self) -> tuple[float | None, ...]:
        """Returns each position's acceptance rate among the rounds that reached it.

        A position that no round reached has None. One that was reached and not drafted counts as
        rejected.
        """
        passed = [*itertools.accumulate(self.histogram[:0:-1])][::-1]
        pairs = zip(passed, self.closed, strict=False)
        return tuple(yes / (yes + no) if yes + no else None for yes, no in pairs)


def rounds_of(result: Result) -> Iterator[CountedRound]:
    """Yields each round of a result, from its trace."""
    prefix = result.manifest.prompt_length
    for each in result.trace:
        is_cut = each.terminal is None
        yield CountedRound(each.committed - (not is_cut), is_cut, prefix)
        prefix += each.committed


def are_chains(results: Sequence[Result], k: int) -> bool:
    """Returns whether the rounds drafted about k tokens each, as chains of a fixed k do.

    A round near the end of a text may draft fewer.
    """
    least = most = 0
    for result in results:
        end = result.manifest.prompt_length + len(result.tokens)
        least += sum(min(k, end - each.prefix) for each in rounds_of(result))
        most += k * result.stats.rounds
    return _LEAST_SHARE * least <= sum(result.stats.proposed for result in results) <= most


def by_policy(results: Sequence[Result], k: int) -> dict[str, Counts]:
    """Returns the rounds' counts for each combination of temperature and sampling settings."""
    groups: dict[tuple[float, str], list[CountedRound]] = collections.defaultdict(list)
    for result in results:
        temperature, settings = result.manifest.temperature, result.manifest.settings
        name = ", ".join([f"temperature={temperature:g}" if temperature else "greedy", *settings])
        groups[temperature, name] += rounds_of(result)
    return {name: Counts.of(rounds, k) for (_, name), rounds in sorted(groups.items())}


def by_prefix(rounds: Iterable[CountedRound], k: int) -> dict[str, Counts]:
    """Returns the rounds' counts by the length of the text before them.

    The keys are ranges of lengths that double, such as "64-127".
    """
    groups = collections.defaultdict(list)
    for each in rounds:
        groups[max(_SHORTEST_BUCKET, 1 << each.prefix.bit_length())].append(each)
    return {
        f"{0 if end == _SHORTEST_BUCKET else end // 2}-{end - 1}": Counts.of(groups[end], k)
        for end in sorted(groups)
    }
