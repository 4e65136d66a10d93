"""Drafters that give the logits of every depth in one pass. No draft sees the ones before it."""

import abc
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core.context import Context, Extent
from specjax.core.draft import Draft
from specjax.core.randomness import Stream
from specjax.drafters.learned.base import Learned
from specjax.drafters.stepwise import Logits
from specjax.sampling.history import History
from specjax_models import Model

Ahead = Float[Array, "batch depth vocab"]


class AtOnce(Learned):
    """The state of `read` and `peek` is the table that `ahead` gave."""

    @abc.abstractmethod
    def ahead(
        self, state: Any, context: Context, live: Bool[Array, "batch depth"]
    ) -> tuple[Float[Array, "batch depth kept"], Any]:
        """The logits of the first drafts, over its own vocabulary."""

    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        live = jnp.arange(context.extent.depth)[None, :] < context.limit[:, None]
        logits, state = self.ahead(state, context, live)
        table = self.widened(logits, context.vocab_size)
        return super().propose(table, context, stream)[0], state

    def read(
        self, context: Context, state: Ahead, history: History, live: Bool[Array, " batch"]
    ) -> tuple[Logits, Ahead]:
        return state[jnp.arange(len(live)), history.length - context.length], state

    def peek(
        self,
        context: Context,
        state: Ahead,
        draft: Draft,
        wanted: Int[Array, "batch n"],
        live: Bool[Array, "batch n"],
    ) -> tuple[Float[Array, "batch n vocab"], Ahead]:
        rows, depth = jnp.arange(len(live))[:, None], draft.ancestry[:, 1:, 1:].sum(axis=2)
        return state[rows, depth[rows, wanted]], state

    def extent(self, k: int | None) -> Extent:
        return super().extent(self.depth if k is None else min(k, self.depth))

    def cost(self, target: Model) -> float:
        return super().cost(target) / self.depth
