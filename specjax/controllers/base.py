"""The protocol of a controller, and the one that never changes its mind."""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.arguments import MAX_K
from specjax.context import Feedback
from specjax.describing import describe
from specjax.drafters import Drafter
from specjax.part import Part
from specjax_models import Model


class Controller(Part):
    """Chooses each round's number of drafts, or a tree's depth. No choice changes the output's law.

    Subclasses are frozen dataclasses and pytrees. The state's leaves have the row as their first
    axis, and rows must not depend on each other. The methods from `init` on run under `jax.jit`.

    Attributes:
        k: The most that it may choose. None leaves that to the drafter or the tree.
    """

    k: int | None = struct.field(pytree_node=False, default=None)

    def serving(self, target: Model, drafter: Drafter) -> Self:
        """This controller with its defaults for a pair. Raises ValueError for a bad field."""
        return self

    def schedule(self, k: int) -> str:
        """What the manifest says, for a request that may have k drafts."""
        return describe(self.replace(k=k))

    def init(self, batch: int) -> Any:
        return ()

    def limit(self, state: Any) -> Int[Array, " batch"] | int:
        """The most drafts that the next round gets. `k` and the budget cut it further."""
        return MAX_K

    def go_on(self, state: Any, confidence: Float[Array, " batch"]) -> Bool[Array, " batch"]:
        """Whether to draft more, after a draft that its drafter gave this probability."""
        return jnp.ones(confidence.shape, bool)

    def observe(self, state: Any, feedback: Feedback) -> Any:
        """The state after a round. It is dropped for a row that did not run."""
        return state


class Fixed(Controller):
    """k drafts in every round. An integer given as `k` means this."""

    def schedule(self, k: int) -> str:
        return f"fixed(k={k})"
