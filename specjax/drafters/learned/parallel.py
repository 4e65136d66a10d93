"""This module holds the base of drafters that give the logits of every depth in one pass."""

import abc
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core import Context, Draft, Extent, Stream
from specjax.drafters.learned.base import Learned
from specjax.drafters.stepwise import Logits, unless_idle
from specjax.sampling.history import History
from specjax_models import Model

Ahead = Float[Array, "batch depth vocab"]


class AtOnce(Learned):
    """`AtOnce` is the base of drafters that give the logits of every depth in one pass.

    No draft depends on the drafts before it. A subclass gives `ahead`, which returns a table of
    logits by depth. `read` and `peek` get that table as their state, and only look in it.
    """

    @abc.abstractmethod
    def ahead(
        self, state: Any, context: Context, live: Bool[Array, "batch depth"]
    ) -> tuple[Float[Array, "batch depth kept"], Any]:
        """Returns the logits of each depth over its own vocabulary, and the next state.

        `live` says which depths each row needs.
        """

    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        """Computes the logits of all depths, and samples a chain or a tree from them."""
        live = jnp.arange(context.extent.depth)[None, :] < context.limit[:, None]
        logits, state = unless_idle(lambda own: self.ahead(own, context, live), state, context)
        table = self.widened(logits, context.vocab_size)
        return super().propose(table, context, stream)[0], state

    def read(
        self, context: Context, state: Ahead, history: History, live: Bool[Array, " batch"]
    ) -> tuple[Logits, Ahead]:
        """Returns the table's logits for a chain's next depth, and the table."""
        return state[jnp.arange(len(live)), history.length - context.length], state

    def peek(
        self,
        context: Context,
        state: Ahead,
        draft: Draft,
        wanted: Int[Array, "batch n"],
        live: Bool[Array, "batch n"],
    ) -> tuple[Float[Array, "batch n vocab"], Ahead]:
        """Returns the table's logits for the depth below each `wanted` node, and the table."""
        rows, depth = jnp.arange(len(live))[:, None], draft.ancestry[:, 1:, 1:].sum(axis=2)
        return state[rows, depth[rows, wanted]], state

    def extent(self, k: int | None) -> Extent:
        """Returns the size of its drafts, which are no deeper than it was trained for."""
        return super().extent(self.depth if k is None else min(k, self.depth))

    def cost(self, target: Model) -> float:
        """Returns the cost of its one pass, divided among the drafts that it gives."""
        return super().cost(target) / self.depth
