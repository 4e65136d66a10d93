"""The ledger of one way to speculate: the tokens that a round gives, against its time."""

import dataclasses
import itertools
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from specjax.generation.results import Result
from specjax.ledger import counts as counting
from specjax.ledger.costs import Costs, depth_of
from specjax.ledger.counts import Counts
from specjax.ledger.rendering import statement
from specjax.support.validation import MAX_K, integer, is_list, plain, real

_HALVINGS = 40


@dataclasses.dataclass(frozen=True)
class Ledger:
    """A is a round's accepted drafts, G its published tokens, T its time, and H the tokens left.

    Print it for the whole statement. H is taken to be independent of A.

    Attributes:
        acceptance: For each position, the chance that its draft is accepted if all before it were.
            After a rate of 0, nothing is reached, and the rest must be None.
        costs: Without them, it knows tokens and no times.
        stop_rate: The chance that a token ends the text: 1 over the texts' mean length.
        remaining: The budget that is left, for the ledger of a text's last rounds.
        counts: The rounds that the rates were taken from, as are the next two.
    """

    acceptance: Sequence[float | None]
    costs: Costs | None = None
    _: dataclasses.KW_ONLY
    stop_rate: float = 0.0
    remaining: int | None = None
    counts: Counts | None = dataclasses.field(default=None, repr=False)
    by_policy: Mapping[str, Counts] = dataclasses.field(default_factory=dict, repr=False)
    by_prefix: Mapping[str, Counts] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        vars(self)["acceptance"] = _checked(plain(self.acceptance))
        real("stop_rate", self.stop_rate, maximum=1)
        if self.remaining is not None:
            integer("remaining", self.remaining, minimum=1)
        if not isinstance(self.costs, Costs | None):
            raise TypeError(f"costs must be a ledger.Costs, not {self.costs!r:.60}")
        if self.costs:
            self.costs.at(self.k)

    @classmethod
    def of(cls, results: Sequence[Result], costs: Costs | None = None) -> Self:
        """From the results of `generate`. For a tree, a position is a depth.

        It warns if the rounds were not chains of k drafts, which waste and times are counted for.
        """
        k = depth_of(results)
        if not counting.are_chains(results, k):
            warnings.warn(
                f"these rounds were not all chains of {k} drafts, so the ledger's acceptance is "
                "theirs, and its waste and times are not; for those, run a draft model with an "
                "integer k, or use `bench`",
                stacklevel=2,
            )
        rounds = [each for result in results for each in counting.rounds_of(result)]
        texts = sum(bool(result.tokens) for result in results)
        return dataclasses.replace(
            cls.from_counts(Counts.of(rounds, k), texts, costs),
            by_policy=counting.by_policy(results, k),
            by_prefix=counting.by_prefix(rounds, k),
        )

    @classmethod
    def from_counts(cls, counts: Counts, texts: int, costs: Costs | None = None) -> Self:
        """The rounds of so many texts. A position that they all ended before gets a rate of 0."""
        if not counts.rounds:
            raise ValueError("a ledger needs at least one round, and these texts have no tokens")
        rates = list(counts.acceptance)
        if None in rates and 0 not in rates:
            rates[rates.index(None)] = 0.0
        return cls(rates, costs, stop_rate=min(1, texts / counts.tokens), counts=counts)

    @property
    def k(self) -> int:
        return len(self.acceptance)

    @property
    def survival(self) -> tuple[float, ...]:
        """P(A >= j), for j from 0 to k."""
        rates = (rate or 0.0 for rate in self.acceptance)
        return tuple(itertools.accumulate(rates, operator.mul, initial=1.0))

    @property
    def lengths(self) -> tuple[float, ...]:
        """P(A = a), for a from 0 to k."""
        return tuple(a - b for a, b in itertools.pairwise((*self.survival, 0.0)))

    @property
    def accepted(self) -> float:
        """The drafts that a round publishes: E[min(A, H)]."""
        return self._before_the_stop(self.survival[1:])

    @property
    def committed(self) -> float:
        """The tokens per round: E[G] = E[min(A + 1, H)]."""
        return self._before_the_stop(self.survival)

    @property
    def wasted(self) -> float:
        """The positions of a whole chain that are verified and thrown away."""
        return self.k - self.accepted

    @property
    def round_time(self) -> float:
        return self._costs.round_time(self.k)

    @property
    def time_per_token(self) -> float:
        """E[T] / E[G], the long run's time over its tokens. That is not E[T / G]."""
        return self.round_time / self.committed

    @property
    def speedup(self) -> float:
        """Over plain decoding, with each text's prefill spread over its tokens."""
        plain, own = (
            each.time_per_token + self.stop_rate * self._costs.at(each.k)["prefill"]
            for each in (self.at(0), self)
        )
        return plain / own

    @property
    def break_even(self) -> float | None:
        """The least rate, at every position, that makes this k pay. None if even 1 does not."""

        def pays(rate: float) -> bool:
            return self._with([rate] * self.k).speedup >= 1

        low, high = 0.0, 1.0
        if not pays(high):
            return None
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if pays(middle) else (middle, high)
        return high if low else 0.0

    @property
    def best_k(self) -> int:
        """The least k, up to this one, with the highest speed-up. 0 if none pays."""
        return max(range(self.k + 1), key=lambda k: round(self.at(k).speedup, 12))

    def at(self, k: int) -> Self:
        """With the first k positions alone, at the rates that they have here."""
        return self._with(self.acceptance[: integer("k", k, maximum=self.k)])

    def __str__(self) -> str:
        return statement(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    @property
    def _costs(self) -> Costs:
        if self.costs is None:
            raise ValueError("this ledger has no costs; give it Costs, or those of measure_costs")
        return self.costs

    def _with(self, acceptance: Sequence[float | None]) -> Self:
        stops: dict[str, Any] = {"stop_rate": self.stop_rate, "remaining": self.remaining}
        return type(self)(acceptance, self.costs, **stops)

    def _before_the_stop(self, chances: Sequence[float]) -> float:
        """The sum of those for a round's first, second, ... token, if the text gets that far."""
        return sum(s * (1 - self.stop_rate) ** j for j, s in enumerate(chances[: self.remaining]))


def _checked(acceptance: Any) -> tuple[float | None, ...]:
    if not is_list(acceptance) or len(acceptance) > MAX_K:
        raise ValueError(
            f"acceptance must list a rate for each of up to {MAX_K} positions, as in [0.8] * 4, "
            f"not {acceptance!r:.60}"
        )
    rates: list[float | None] = []
    for position, rate in enumerate(acceptance, 1):
        if all(rates):
            rate = real(f"the acceptance at position {position}", rate, maximum=1)
        elif rate is not None:
            raise ValueError(
                f"position {position} is never reached, since position {rates.index(0) + 1} "
                f"accepts nothing, so it cannot have the rate {rate!r:.60}; drop it, or give None"
            )
        rates.append(rate)
    return tuple(rates)
