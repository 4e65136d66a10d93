"""Drafters that give logits for one token after another, and so can grow chains and trees."""

import abc
import functools
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.core.context import Context, Extent
from specjax.core.draft import Draft, probability
from specjax.core.randomness import Stream
from specjax.drafters.base import Drafter
from specjax.sampling.history import History
from specjax.sampling.policy import Policy
from specjax.sampling.temperature import soften, temper
from specjax.trees.base import Shape
from specjax_models import Card

Logits = Float[Array, "batch vocab"]
Read = Callable[[Any, History, Bool[Array, " batch"]], tuple[Logits, Any]]

_Carry = tuple[Draft, Any, Policy, Bool[Array, " batch"], Float[Array, " batch"]]


class Stepwise(Drafter):
    """Subclasses give raw logits over the target's ids. The draws and their q are seen to here."""

    tree: Shape | None = struct.field(default=None, kw_only=True)

    @abc.abstractmethod
    def read(
        self, context: Context, state: Any, history: History, live: Bool[Array, " batch"]
    ) -> tuple[Logits, Any]:
        """The logits after `history`: the published text, and the drafts of a chain so far."""

    @abc.abstractmethod
    def peek(
        self,
        context: Context,
        state: Any,
        draft: Draft,
        wanted: Int[Array, "batch n"],
        live: Bool[Array, "batch n"],
    ) -> tuple[Float[Array, "batch n vocab"], Any]:
        """The logits after some drafts of a tree, once the published text has been read."""

    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        read, peek = (functools.partial(method, context) for method in (self.read, self.peek))
        if self.tree is None:
            return grow_chain(read, state, context, stream)
        first, state = read(state, context.policy.history, context.limit > 0)
        return self.tree.grow(first, peek, state, context, stream)

    def check(self, target: Card) -> None:
        if not isinstance(self.tree, Shape | None):
            raise TypeError(f"tree must be a shape, such as Tree.of([3, 2]), not {self.tree!r:.60}")
        if self.tree is not None:
            self.tree.check()

    def extent(self, k: int | None) -> Extent:
        return Extent.chain(k) if self.tree is None else self.tree.extent(k)

    def with_tree(self, tree: Shape) -> Self:
        return self.replace(tree=tree)


def grow_chain(read: Read, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
    """Samples under the draft's policy. A draft that the controller doubts is the last one."""
    rows = jnp.arange(len(context.length))

    def advance(carry: _Carry) -> _Carry:
        draft, state, policy, going, path = carry
        logits, state = read(state, policy.history, going)
        adjusted = policy.adjust(logits)
        q = temper(adjusted, policy.settings)
        token = stream.categorical(q, draft.count)
        slot = jnp.where(going, draft.count, context.k)
        draft = Draft(
            draft.tokens.at[rows, slot].set(token, mode="drop"),
            draft.count + going,
            draft.dense_logits.at[rows, slot].set(q, mode="drop"),
        )
        latest = probability(soften(adjusted, policy.settings.temperature), token).astype(float)
        sure = context.go_on(draft.count, latest, path := path * latest)
        policy = policy.advance(token, going)
        return draft, state, policy, going & sure & (draft.count < context.limit), path

    shape = (len(rows), context.k)
    q = jnp.zeros((*shape, context.vocab_size))
    empty = Draft(jnp.zeros(shape, jnp.int32), jnp.zeros(len(rows), jnp.int32), q)
    first = (empty, state, context.policy, context.limit > 0, jnp.ones(len(rows)))
    return lax.while_loop(lambda carry: carry[3].any(), advance, first)[:2]
