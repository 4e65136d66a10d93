"""A draft, as data: a chain or a tree of proposed tokens."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.core.context import Context
from specjax.support.validation import check_shapes
from specjax_models import Block, Cache


class Draft(struct.PyTreeNode):
    """Proposed tokens, of which the first `count` in each row are real.

    The frontier is node 0, and draft i is node i + 1.

    Attributes:
        logits: The q that each token was really drawn from, after any processing. None means that
            the tokens were chosen without chance, so that each q is a point mass.
        parents: For a tree, the earlier draft that each one follows, or -1 for the frontier.
            Siblings come in the order of their draws. None means a chain.
        probes: How many tokens after those are no candidates. The target scores them for the
            drafter's sake alone.
        cache: The target's, if the drafter wrote past its length.
    """

    tokens: Int[Array, "batch k"]
    count: Int[Array, " batch"]
    logits: Float[Array, "batch k vocab"] | None = None
    parents: Int[Array, "batch k"] | None = None
    probes: Int[Array, " batch"] | None = None
    cache: Cache | None = None

    @property
    def drafted(self) -> Bool[Array, "batch k"]:
        return jnp.arange(self.tokens.shape[1])[None, :] < self.count[:, None]

    @property
    def size(self) -> Int[Array, " batch"]:
        """The drafts and the probes."""
        return self.count if self.probes is None else self.count + self.probes

    @property
    def parent_nodes(self) -> Int[Array, "batch k"]:
        """For each draft, the node that it follows, whose row of p scores it."""
        if self.parents is None:
            return jax.lax.broadcasted_iota(jnp.int32, self.tokens.shape, 1)
        return self.parents + 1

    @property
    def ancestry(self) -> Bool[Array, "batch k+1 k+1"]:
        """At [i, j], whether node j is node i or lies on the way to it."""
        ancestor = jnp.pad(self.parent_nodes, ((0, 0), (1, 0)))
        batch, width = ancestor.shape
        visible = jnp.broadcast_to(jnp.eye(width, dtype=bool), (batch, width, width))
        for _ in range(width.bit_length()):  # each turn doubles the generations seen
            visible |= jnp.take_along_axis(visible, ancestor[:, :, None], axis=1)
            ancestor = jnp.take_along_axis(ancestor, ancestor, axis=1)
        return visible

    @property
    def dense_logits(self) -> Float[Array, "batch k vocab"]:
        assert self.logits is not None
        return self.logits

    def ancestors_of(self, wanted: Int[Array, "batch n"], live: Bool[Array, "batch n"]) -> Block:
        """The drafts as a block, in which the wanted ones and those on the way to them are live.

        A block sees no provisional slot but its own, so the ancestors must go through again.
        """
        visible = self.ancestry[:, 1:, 1:]
        needed = (visible[jnp.arange(len(live))[:, None], wanted] & live[:, :, None]).any(axis=1)
        depth = visible.sum(axis=2, dtype=jnp.int32) - 1
        return Block(self.tokens, depth, visible & needed[:, :, None])

    def probabilities(
        self, p: Float[Array, "batch k+1 vocab"]
    ) -> tuple[Float[Array, "batch k"], Float[Array, "batch k"]]:
        """Each draft's probability under the target's processed logits `p`, and under its q."""
        target = probability(self.scoring(p), self.tokens)
        if self.logits is None:
            return target, jnp.ones_like(target)
        return target, probability(self.logits.astype(p.dtype), self.tokens)

    def scoring(self, by_node: Float[Array, "batch k+1 *each"]) -> Float[Array, "batch k *each"]:
        """For each draft, the entry of the node that it follows."""
        rows = jnp.arange(len(by_node))[:, None]
        return by_node[:, :-1] if self.parents is None else by_node[rows, self.parent_nodes]

    def conformed(self, context: Context) -> Self:
        """Checks a drafter's shapes where they enter the round, and holds it to its room."""
        batch, k = len(context.length), context.k
        shapes: dict[str, tuple[int, ...]] = {"tokens": (batch, k), "count": (batch,)}
        shapes |= {"logits": (batch, k, context.vocab_size), "parents": (batch, k)}
        check_shapes("drafter", self, shapes | {"probes": (batch,)})

        def held(number: Array, most: Array) -> Int[Array, " batch"]:
            return jnp.clip(number, 0, most).astype(jnp.int32)

        room = context.limit
        if self.parents is not None:  # a tree ends before its first draft that lies too deep
            depth = self.ancestry[:, 1:].sum(axis=2) - 1
            too_deep = self.drafted & (depth > context.limit[:, None])
            room = jnp.minimum(context.room, jnp.cumprod(~too_deep, axis=1).sum(axis=1))
        count = held(self.count, room)
        return self.replace(
            tokens=self.tokens.astype(jnp.int32),
            count=count,
            logits=None if self.logits is None else self.logits.astype(float),
            parents=None if self.parents is None else self.parents.astype(jnp.int32),
            probes=None if self.probes is None else held(self.probes, room - count),
            cache=None,
        )

    def block(self, frontier: Int[Array, " batch"], running: Bool[Array, " batch"]) -> Block:
        """What the target verifies: the frontier at index 0, and then the drafts."""
        tokens = jnp.concatenate([frontier[:, None], self.tokens], axis=1)
        chain = Block.chain(tokens, jnp.where(running, 1 + self.size, 0))
        if self.parents is None:
            return chain
        visible = self.ancestry
        return Block(tokens, visible.sum(axis=-1, dtype=jnp.int32) - 1, visible & chain.visible)


def probability(
    logits: Float[Array, "*rows vocab"], tokens: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    """Zero for an id outside the vocabulary."""
    chosen = jax.nn.one_hot(tokens, logits.shape[-1], dtype=bool)
    return jnp.where(chosen, jax.nn.softmax(logits), 0).sum(axis=-1)


def point_mass(tokens: Int[Array, "*rows"], vocab_size: int) -> Float[Array, "*rows vocab"]:
    """The logits of tokens that were chosen without chance."""
    return jnp.where(jax.nn.one_hot(tokens, vocab_size, dtype=bool), 0, -jnp.inf).astype(float)
