"""Where a round's time goes, found by waiting for each of its stages in turn."""

import dataclasses
from collections.abc import Mapping
from typing import Self

from specjax import round as stages
from specjax.batch.programs import Programs, decide, in_place
from specjax.core.state import State
from specjax.log import RoundInfo


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """Seconds spent on all the rows in flight. Each includes the host's dispatch of its stages.

    Attributes:
        verify: The target's pass, its head and the processors.
        state: Accepting, stopping and publishing, and the retained layout's extra pass.
    """

    prefill: float
    draft: float
    verify: float
    state: float

    @classmethod
    def of(cls, seconds: Mapping[str, float]) -> Self:
        named = {"prefill": "start", "draft": "propose", "verify": "verify"}
        rest = sum(value for name, value in seconds.items() if name not in named.values())
        return cls(**{field: seconds.get(name, 0.0) for field, name in named.items()}, state=rest)


@dataclasses.dataclass(frozen=True)
class Clock:
    """A reading of a run's clocks, or the difference of two. `stages` is None without a profile."""

    seconds: float
    compile_seconds: float
    stages: Mapping[str, float] | None

    def __sub__(self, earlier: "Clock") -> "Clock":
        before = earlier.stages or {}
        stages = self.stages and {name: t - before.get(name, 0) for name, t in self.stages.items()}
        return Clock(
            self.seconds - earlier.seconds, self.compile_seconds - earlier.compile_seconds, stages
        )

    @property
    def profile(self) -> Profile | None:
        return None if self.stages is None else Profile.of(self.stages)


def timed_step(programs: Programs, state: State) -> tuple[State, RoundInfo]:
    """`step`, with each stage as a program of its own. It uses `state` up."""
    state, draft = programs.call(in_place(stages.propose), state)
    state, scores = programs.call(in_place(stages.verify), state, draft)
    decision, info = programs.call(decide, state, draft, scores)
    for stage in stages.commit_cache, stages.commit_output:
        state = programs.call(in_place(stage), state, decision, info)
    return programs.call(in_place(stages.prepare), state, scores, decision, info), info
