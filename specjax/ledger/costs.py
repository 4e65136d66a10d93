"""What a round costs, by stage and by its number of drafts."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from specjax.generation.results import Result
from specjax.support.validation import is_list, plain, real

Cost = float | Sequence[float]
STAGES = ("draft", "verify", "state", "queue")

_HUGE = 1e30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Costs:
    """Times in any one unit. Each is a number, or a list with the time at each k from 0 on.

    A round at k = 0 is a step of plain decoding.

    Attributes:
        draft: A number is the time of one draft, and a list has those of all k together.
        verify: The target's pass over the frontier and the drafts.
        state: Accepting, stopping and publishing.
        queue: Waiting for other requests. specjax has no queue, so it never measures one.
        prefill: Reading the prompt, which happens once a text and not once a round.
    """

    draft: Cost = 0.0
    verify: Cost = 1.0
    state: Cost = 0.0
    queue: Cost = 0.0
    prefill: Cost = 0.0

    def __post_init__(self) -> None:
        vars(self).update({name: _checked(name, cost) for name, cost in vars(self).items()})
        if not np.all(self.verify):
            raise ValueError("the verify cost must be above 0: the target's pass is never free")

    @classmethod
    def of(cls, results: Sequence[Result], plain: Sequence[Result]) -> Self:
        """Seconds, from a run with a drafter and one without, both with `profile=True`.

        The ks between theirs lie on a straight line. `measure_costs` times each of them.
        """
        k, first, last = depth_of(results), _mean_profile(plain), _mean_profile(results)
        if depth_of(plain) or not k:
            raise ValueError("`results` must be of a run with drafts, and `plain` of one without")
        lines = {name: np.linspace(first[name], last[name], k + 1) for name in first}
        lines["prefill"][1:] = last["prefill"]
        return cls(**{name: line.tolist() for name, line in lines.items()})

    def at(self, k: int) -> dict[str, float]:
        """Every field's time with k drafts."""
        found = {}
        for name, cost in vars(self).items():
            if is_list(cost) and k >= len(cost):
                raise ValueError(
                    f"the {name} cost has {len(cost)} entries, and k = {k} needs {k + 1}: "
                    "the first is for k = 0"
                )
            found[name] = cost[k] if is_list(cost) else cost * (k if name == "draft" else 1)
        return found

    def round_time(self, k: int) -> float:
        times = self.at(k)
        return sum(times[stage] for stage in STAGES)


def depth_of(results: Sequence[Result]) -> int:
    """The most drafts that a path could have."""
    if not (is_list(results) and results and all(isinstance(r, Result) for r in results)):
        raise ValueError(f"expected the results of `generate`, not {results!r:.60}")
    return max(len(result.stats.acceptance_by_position) for result in results)


def _checked(name: str, cost: Any) -> Cost:
    def one(value: Any) -> float:
        return real(f"the {name} cost", value, maximum=_HUGE)

    return tuple(map(one, cost)) if is_list(cost := plain(cost)) else one(cost)


def _mean_profile(results: Sequence[Result]) -> dict[str, float]:
    depth_of(results)
    profiles = [vars(result.stats.profile) for result in results if result.stats.profile]
    rounds = sum(result.stats.rounds for result in results)
    if len(profiles) < len(results) or not rounds:
        raise ValueError("costs come from runs with profile=True that had at least one round")
    return {
        name: sum(each[name] for each in profiles) / (len(results) if name == "prefill" else rounds)
        for name in profiles[0]
    }
