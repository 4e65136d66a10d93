"""A decoder under test, with the requests that it is tested on."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from specjax.batch.prefill import capacity_for, lay_out, start
from specjax.checker.report import Finding
from specjax.core.state import State, Status
from specjax.decoder.decoder import Decoder
from specjax.log import RoundInfo
from specjax.sampling.settings import Request, shapes_for

Step = Callable[[Decoder, State], tuple[State, RoundInfo]]


@dataclasses.dataclass(frozen=True, eq=False)
class Harness:
    """Every batch has `batch` rows, so that `step` compiles once."""

    decoder: Decoder
    step: Step
    requests: Sequence[Request]
    batch: int

    @functools.cached_property
    def first(self) -> State:
        """The state after the prompts, on the host, with one row for each request."""
        longest = max(len(r.tokens) + r.max_new_tokens for r in self.requests)
        capacity, shapes = capacity_for(self.decoder, longest), shapes_for(self.requests)
        rows = lay_out(self.decoder, self.requests, capacity, shapes)
        return jax.device_get(start(self.decoder, rows))

    def rows(self, requests: Int[np.ndarray, " n"], rng: np.random.Generator) -> State:
        """A batch that starts with these requests, repeated to fill it. Each row has a new key."""
        state = take(self.first, np.resize(requests, self.batch))
        return state.replace(key=rng.integers(2**32, size=(self.batch, 2), dtype=np.uint32))

    def rounds(self, state: State) -> Iterator[tuple[State, RoundInfo]]:
        """Steps to the end, or for as many rounds as a sound engine could need."""
        for _ in range(max(request.max_new_tokens for request in self.requests)):
            state, info = self.step(self.decoder, state)
            yield state, info
            if Status.RUNNING not in np.asarray(state.status):
                return

    def finish(self, state: State) -> State:
        return functools.reduce(lambda _, round_: round_[0], self.rounds(state), state)

    def finding(self, check: Any, passed: bool | None, summary: str, **details: Any) -> Finding:
        return Finding(
            check=check,
            model=self.decoder.target.card.name,
            layout=self.decoder.layout.name,
            status="skipped" if passed is None else "passed" if passed else "failed",
            summary=summary,
            **details,
        )


def take(state: State, rows: Any) -> State:
    return jax.tree.map(lambda leaf: leaf[rows], state)
