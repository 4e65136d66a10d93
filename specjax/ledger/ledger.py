"""This module sets the tokens that a speculative round gives against the time that it takes."""

import dataclasses
import itertools
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from specjax.generation.results import Result
from specjax.ledger import counts as counting
from specjax.ledger import rendering
from specjax.ledger.costs import STAGES, Costs, depth_of
from specjax.ledger.counts import Counts
from specjax.support.validation import MAX_K, integer, is_list, plain, real

_LEAST_RATE = 1e-12  # stands for 0, after which a ledger refuses any further rate


@dataclasses.dataclass(frozen=True)
class Ledger:
    """A `Ledger` predicts tokens per round and speed-up from acceptance rates and costs.

    Print it to see all its figures. In the formulas, A is the number of drafts that a round
    accepts, G the number of tokens that it adds, T its time, and H the number of tokens until the
    text ends. H is taken to be independent of A.

    Attributes:
        acceptance: For each position, the chance that its draft is accepted if all before it were.
            No position after a rate of 0 is reached, so those must be None.
        costs: The times of the stages. Without them, the ledger predicts tokens and no times.
        stop_rate: The chance that a token ends the text: 1 over the texts' mean length.
        remaining: The token budget that is left, for a ledger of a text's last rounds.
        counts: The rounds that the rates were taken from, if they come from a run or an estimate.
        by_policy: A run's rounds for each combination of temperature and sampling settings.
        by_prefix: A run's rounds by the length of the text before them.
        experts: For a run of a target with experts, the distinct ones that a round read on average,
            summed over the layers.
    """

    acceptance: Sequence[float | None]
    costs: Costs | None = None
    _: dataclasses.KW_ONLY
    stop_rate: float = 0.0
    remaining: int | None = None
    counts: Counts | None = dataclasses.field(default=None, repr=False)
    by_policy: Mapping[str, Counts] = dataclasses.field(default_factory=dict, repr=False)
    by_prefix: Mapping[str, Counts] = dataclasses.field(default_factory=dict, repr=False)
    experts: float | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        vars(self)["acceptance"] = _checked_rates(plain(self.acceptance))
        real("stop_rate", self.stop_rate, maximum=1)
        if self.remaining is not None:
            integer("remaining", self.remaining, minimum=1)
        if not isinstance(self.costs, Costs | None):
            raise TypeError(f"costs must be a ledger.Costs, not {self.costs!r:.60}")
        if self.costs:
            self.costs.at(self.k)

    @classmethod
    def of(cls, results: Sequence[Result], costs: Costs | None = None) -> Self:
        """Returns the ledger of the results of `generate`. For a tree, a position is a depth.

        It warns if the rounds were not chains of k drafts, since waste and times assume that they
        are.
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
        whole = cls.from_counts(Counts.of(rounds, k), texts, costs)
        read = [n for result in results if (n := result.stats.experts_read) is not None]
        return dataclasses.replace(
            whole,
            experts=sum(read) / len(rounds) if len(read) == len(results) else None,
            by_policy=counting.by_policy(results, k),
            by_prefix=counting.by_prefix(rounds, k),
        )

    @classmethod
    def from_counts(cls, counts: Counts, texts: int, costs: Costs | None = None) -> Self:
        """Returns the ledger of the counted rounds, which came from `texts` texts.

        A position that is unreached only because all texts ended before it gets a rate of 0.
        """
        if not counts.rounds:
            raise ValueError("a ledger needs at least one round, and these texts have no tokens")
        rates = list(counts.acceptance)
        if None in rates and 0 not in rates:
            rates[rates.index(None)] = 0.0
        return cls(rates, costs, stop_rate=min(1, texts / counts.tokens), counts=counts)

    @property
    def k(self) -> int:
        """Returns the number of drafts in a round."""
        return len(self.acceptance)

    @property
    def survival(self) -> tuple[float, ...]:
        """Returns P(A >= j), the chance of at least j accepted drafts, for j from 0 to k."""
        rates = (rate or 0.0 for rate in self.acceptance)
        return tuple(itertools.accumulate(rates, operator.mul, initial=1.0))

    @property
    def lengths(self) -> tuple[float, ...]:
        """Returns P(A = a), the chance of exactly a accepted drafts, for a from 0 to k."""
        return tuple(a - b for a, b in itertools.pairwise((*self.survival, 0.0)))

    @property
    def accepted(self) -> float:
        """Returns E[min(A, H)], the expected number of drafts that a round adds to the text."""
        return self._sum_until_stop(self.survival[1:])

    @property
    def committed(self) -> float:
        """Returns E[G] = E[min(A + 1, H)], the expected number of new tokens per round."""
        return self._sum_until_stop(self.survival)

    @property
    def wasted(self) -> float:
        """Returns the expected number of a round's k drafts that are verified and discarded."""
        return self.k - self.accepted

    @property
    def round_time(self) -> float:
        """Returns E[T], the time of a round, in the unit of the costs."""
        return self._costs.round_time(self.k)

    @property
    def time_per_token(self) -> float:
        """Returns E[T] / E[G], a long run's time over its tokens. That is not E[T / G]."""
        return self.round_time / self.committed

    @property
    def speedup(self) -> float:
        """Returns the speed relative to plain decoding, with each text's prefill included."""
        plain, own = (
            each.time_per_token + self.stop_rate * self._costs.at(each.k)["prefill"]
            for each in (self.at(0), self)
        )
        return plain / own

    @property
    def break_even(self) -> float | None:
        """Returns the least acceptance rate at which this k is as fast as plain decoding.

        The same rate is assumed at every position. The result is None if even a rate of 1 is too
        slow.
        """
        import scipy.optimize  # it is slow to import

        def gain(rate: float) -> float:
            return self._with_rates([rate] * self.k).speedup - 1

        if gain(1.0) < 0:
            return None
        return 0.0 if gain(_LEAST_RATE) >= 0 else scipy.optimize.brentq(gain, _LEAST_RATE, 1.0)

    @property
    def best_k(self) -> int:
        """Returns the least k, up to this one, with the highest speed-up. 0 means no drafts."""
        return max(range(self.k + 1), key=lambda k: round(self.at(k).speedup, 12))

    def at(self, k: int) -> Self:
        """Returns the ledger of the first k positions alone, at the rates that they have here."""
        return self._with_rates(self.acceptance[: integer("k", k, maximum=self.k)])

    def __str__(self) -> str:
        stops = f", if each token ends the text with chance {self.stop_rate:.2g}"
        parts = [
            rendering.accepted_lengths(self.acceptance, self.survival, self.lengths, self.counts),
            f"A round accepts {self.accepted:.4f} of {self.k} drafts, wastes {self.wasted:.4f} "
            f"positions and commits {self.committed:.4f} tokens{stops if self.stop_rate else ''}.",
        ]
        if self.experts is not None and self.counts:
            per_token = self.experts * self.counts.rounds / self.counts.tokens
            parts.append(
                f"A round reads {self.experts:.1f} distinct experts over all layers, or "
                f"{per_token:.1f} for each token that it commits."
            )
        if self.costs:
            best = f"The best k is {self.best_k}." if self.best_k else "No k pays."
            parts += [
                table_by_k([self.at(k) for k in range(self.k + 1)]),
                f"A token takes {self.time_per_token:.4g}, against "
                f"{self.costs.round_time(0):.4g} in plain decoding. {best}",
            ]
        parts += rendering.rates("sampling policy", self.by_policy)
        parts += rendering.rates("prefix length", self.by_prefix)
        return "\n\n".join(parts)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    @property
    def _costs(self) -> Costs:
        """Returns the costs, and raises ValueError if the ledger has none."""
        if self.costs is None:
            raise ValueError("this ledger has no costs; give it Costs, or those of measure_costs")
        return self.costs

    def _with_rates(self, acceptance: Sequence[float | None]) -> Self:
        """Returns a ledger with these rates, and with this one's costs and stopping."""
        return type(self)(
            acceptance, self.costs, stop_rate=self.stop_rate, remaining=self.remaining
        )

    def _sum_until_stop(self, chances: Sequence[float]) -> float:
        """Returns the expected tokens, given the chance of a round's first, second, ... token.

        Each chance is weighted by the chance that the text has not ended before that token.
        """
        return sum(s * (1 - self.stop_rate) ** j for j, s in enumerate(chances[: self.remaining]))


def table_by_k(ledgers: Sequence[Ledger]) -> str:
    """Returns a table with a line for each ledger, in which times are in plain decoding steps."""
    return rendering.by_k(
        [
            {"k": each.k, "tokens/round": each.committed, "wasted": each.wasted}
            | {s: each._costs.at(each.k)[s] / each._costs.round_time(0) for s in STAGES}
            | {"speed-up": each.speedup, "break-even": each.break_even if each.k else None}
            for each in ledgers
        ]
    )


def _checked_rates(acceptance: Any) -> tuple[float | None, ...]:
    """Returns the rates as a tuple, and raises ValueError for one that is impossible."""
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
