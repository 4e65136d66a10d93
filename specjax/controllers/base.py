"""This module defines the base class of controllers, what they are told, and `Fixed`."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.core import Feedback, Part
from specjax.drafters import Drafter
from specjax.support.descriptions import describe
from specjax.support.validation import MAX_K
from specjax_models import Model

# What verifying one more token costs, as a fraction of a pass of the target. It is less on
# accelerators, whose passes wait for memory and not for arithmetic.
_ROW_COSTS = {"cpu": 0.04}
_ACCELERATOR_ROW_COST = 0.01
# `Price.cliff` by back end. AVX2's registers hold the partial sums of six tokens, so from seven
# tokens on the matrix kernel goes over each block of weights twice.
_CLIFFS = {"native-avx2": (7, 0.4)}


@dataclasses.dataclass(frozen=True)
class Price:
    """A `Price` estimates what a drafter's drafts cost, in units of one pass of the target.

    It comes from the sizes of the weights and from the back end. Nothing is timed for it.

    Attributes:
        draft: The cost of drafting one token, or one level of a tree.
        row: The cost of verifying one more token.
        widths: How many drafted tokens the target must verify at k = 1, 2 and so on.
        cliff: A number of tokens, and the extra cost of a pass over at least that many.
    """

    draft: float
    row: float
    widths: tuple[int, ...]
    cliff: tuple[int, float] = (0, 0.0)

    @classmethod
    def of(cls, drafter: Drafter, target: Model, depth: int) -> Self:
        """Returns the price of this drafter on this target, for each k up to `depth`."""
        widths = (drafter.extent(k).width for k in range(1, drafter.extent(depth).depth + 1))
        row = _ROW_COSTS.get(target.backend.platform, _ACCELERATOR_ROW_COST)
        cliff = _CLIFFS.get(target.backend.name, cls.cliff)
        return cls(drafter.cost(target), row, tuple(widths), cliff)


class Outlook(struct.PyTreeNode):
    """An `Outlook` says how confident the drafter is of the round's drafts so far.

    In a tree it describes the best of them.

    Attributes:
        drafts: How many drafts there are so far on one path.
        latest: The probability that the drafter gave the last of them. For a greedy row it is the
            probability at temperature 1.
        path: The product of those probabilities over all the drafts.
        greedy: Whether the row's temperature is 0.
    """

    drafts: Int[Array, " batch"]
    latest: Float[Array, " batch"]
    path: Float[Array, " batch"]
    greedy: Bool[Array, " batch"]


class Controller(Part):
    """A `Controller` chooses each round's number of drafts, or the depth of its tree.

    No choice changes the distribution of the output. Subclasses are frozen dataclasses and pytrees.
    The state is any pytree whose leaves have the row as their first axis, and rows must not depend
    on each other. `init`, `limit`, `go_on` and `observe` run under `jax.jit`.

    Attributes:
        k: The most drafts that it may choose. None leaves that to the drafter or the tree.
    """

    k: int | None = struct.field(pytree_node=False, default=None)

    def check(self) -> None:
        """Raises ValueError if a field is out of range."""

    def schedule(self, k: int) -> str:
        """Returns this controller's line in the manifest of a request with up to `k` drafts."""
        return describe(self.replace(k=k))

    def init(self, batch: int) -> Any:
        """Returns the state before the first round, for `batch` rows."""
        return ()

    def limit(self, state: Any, price: Price) -> Int[Array, " batch"] | int:
        """Returns the most drafts that each row may have in the next round.

        `k` and the row's remaining budget may lower that further. With a list of drafters, it is
        called once for each, with that drafter's price.
        """
        return MAX_K

    def go_on(self, state: Any, price: Price, outlook: Outlook) -> Bool[Array, " batch"]:
        """Returns whether each row should draft one more token in this round.

        A drafter that has probabilities asks after each draft. Others, such as lookup, never ask.
        """
        return jnp.ones_like(outlook.greedy)

    def observe(self, state: Any, feedback: Feedback) -> Any:
        """Returns the state after a round. For a row that did not run, the result is ignored."""
        return state


class Fixed(Controller):
    """`Fixed` asks for `k` drafts in every round. It is what an integer given as `k=` means."""

    def schedule(self, k: int) -> str:
        """Returns the manifest's line for this controller, such as "fixed(k=4)"."""
        return f"fixed(k={k})"
