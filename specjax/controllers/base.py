"""The protocol of a controller, and the one that never changes its mind."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.core.context import Feedback
from specjax.core.part import Part
from specjax.drafters import Drafter
from specjax.support.descriptions import describe
from specjax.support.validation import MAX_K
from specjax_models import Model

# What one more token adds to a pass of the target. Accelerators have arithmetic to spare.
_ROW_COSTS = {"cpu": 0.04}
_ACCELERATOR_ROW_COST = 0.01
# AVX2's registers hold the sums of six tokens. A seventh needs a second sweep of each panel.
_CLIFFS = {"native-avx2": (7, 0.4)}


@dataclasses.dataclass(frozen=True)
class Price:
    """What a drafter's drafts cost, in passes of the target. No clock is read for it.

    Attributes:
        draft: Of drafting one token, or one level of a tree.
        row: Of verifying one more token.
        widths: The tokens to verify at each k from 1 on.
        cliff: A pass over so many tokens or more, and what that costs besides.
    """

    draft: float
    row: float
    widths: tuple[int, ...]
    cliff: tuple[int, float] = (0, 0.0)

    @classmethod
    def of(cls, drafter: Drafter, target: Model, depth: int) -> Self:
        widths = (drafter.extent(k).width for k in range(1, drafter.extent(depth).depth + 1))
        row = _ROW_COSTS.get(target.backend.platform, _ACCELERATOR_ROW_COST)
        cliff = _CLIFFS.get(target.backend.name, cls.cliff)
        return cls(drafter.cost(target), row, tuple(widths), cliff)


class Outlook(struct.PyTreeNode):
    """How sure a drafter is of the round's drafts so far. In a tree, that is of its best ones.

    Attributes:
        drafts: How many there are on a path.
        latest: The probability that the drafter gave the last of them, at temperature 1 if greedy.
        path: The product of those probabilities over all of them.
    """

    drafts: Int[Array, " batch"]
    latest: Float[Array, " batch"]
    path: Float[Array, " batch"]
    greedy: Bool[Array, " batch"]


class Controller(Part):
    """Chooses each round's number of drafts, or a tree's depth. No choice changes the output's law.

    Subclasses are frozen dataclasses and pytrees. The state's leaves have the row as their first
    axis, and rows must not depend on each other. The methods from `init` on run under `jax.jit`.

    Attributes:
        k: The most that it may choose. None leaves that to the drafter or the tree.
    """

    k: int | None = struct.field(pytree_node=False, default=None)

    def check(self) -> None:
        """Raises ValueError if a field is out of range."""

    def schedule(self, k: int) -> str:
        """What the manifest says, for a request that may have k drafts."""
        return describe(self.replace(k=k))

    def init(self, batch: int) -> Any:
        return ()

    def limit(self, state: Any, price: Price) -> Int[Array, " batch"] | int:
        """The most drafts for the next round, which `k` and the budget cut further.

        It is asked for each of several drafters, with that one's price.
        """
        return MAX_K

    def go_on(self, state: Any, price: Price, outlook: Outlook) -> Bool[Array, " batch"]:
        """Whether to draft more. A drafter that has probabilities asks after each draft."""
        return jnp.ones_like(outlook.greedy)

    def observe(self, state: Any, feedback: Feedback) -> Any:
        """The state after a round. It is dropped for a row that did not run."""
        return state


class Fixed(Controller):
    """k drafts in every round. An integer given as `k` means this."""

    def schedule(self, k: int) -> str:
        return f"fixed(k={k})"
