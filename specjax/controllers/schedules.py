"""The two controllers of transformers' assisted decoding."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from specjax.controllers.base import Controller, Outlook, Price
from specjax.core.context import DEFAULT_K, Feedback
from specjax.support.validation import MAX_K, integer, real

Counts = Int[Array, " batch"]


class Heuristic(Controller):
    """Two more drafts after a round that accepted all, and one fewer after a rejection."""

    k: int = struct.field(pytree_node=False, default=12)
    start: int = struct.field(default=DEFAULT_K, kw_only=True)

    def check(self) -> None:
        integer("start", self.start, minimum=1, maximum=MAX_K)

    def init(self, batch: int) -> Counts:
        return jnp.full(batch, jnp.minimum(self.start, self.k), jnp.int32)

    def limit(self, state: Counts, price: Price) -> Counts:
        return state

    def observe(self, state: Counts, feedback: Feedback) -> Counts:
        change = jnp.select([feedback.rejected, feedback.accepted > 0], [-1, 2], 0)
        return jnp.clip(state + change, 1, self.k)


class Confidence(Controller):
    """Stops after a draft whose own probability is under `threshold`.

    That draft is still verified: dropping it would change q. For a greedy row the probability is
    the one at temperature 1.
    """

    k: int = struct.field(pytree_node=False, default=12)
    threshold: float = struct.field(default=0.4, kw_only=True)

    def check(self) -> None:
        real("threshold", self.threshold, maximum=1)

    def go_on(self, state: Any, price: Price, outlook: Outlook) -> Bool[Array, " batch"]:
        return outlook.latest >= self.threshold
