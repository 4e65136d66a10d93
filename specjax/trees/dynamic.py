"""A tree that grows where the draft is confident (EAGLE-2; Li et al., 2024)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.core.context import Context, Extent
from specjax.core.draft import Draft
from specjax.core.randomness import Stream
from specjax.sampling.temperature import soften
from specjax.support.validation import MAX_K, integer, real
from specjax.trees.base import Peek, Shape


class _Growth(struct.PyTreeNode):
    """The best nodes so far, best first. A score is the log-probability of a node's whole path."""

    draft: Draft
    scores: Float[Array, "batch size"]
    is_new: Bool[Array, "batch size"]


class Dynamic(Shape):
    """Keeps the `size` likeliest paths of up to `depth` tokens, and none less likely than `floor`.

    Each step gives the `width` best of the newest nodes their `width` best children. Nothing is
    sampled, so every q is a point mass. That suits greedy decoding, and is always exact.
    """

    size: int = struct.field(pytree_node=False, default=8)
    depth: int = struct.field(pytree_node=False, default=6, kw_only=True)
    width: int = struct.field(pytree_node=False, default=3, kw_only=True)
    floor: float = struct.field(default=0.0, kw_only=True)

    def check(self) -> None:
        for name in "size", "depth", "width":
            integer(f"the tree's {name}", getattr(self, name), minimum=1, maximum=MAX_K)
        real("the tree's floor", self.floor, maximum=1)

    def extent(self, k: int | None) -> Extent:
        depth = min(self.depth, self.size, MAX_K if k is None else k)
        return Extent(depth, self.size, branches=True, picked=True)

    def grow(
        self,
        first: Float[Array, "batch vocab"],
        peek: Peek,
        state: Any,
        context: Context,
        stream: Stream,
    ) -> tuple[Draft, Any]:
        policy, batch = context.policy, len(first)

        def sprout(
            level: Array, tree: _Growth, parents: Array, scores: Array, adjusted: Array
        ) -> _Growth:
            soft = soften(adjusted, policy.settings.temperature)
            own, tokens = lax.top_k(soft, min(self.width, soft.shape[2]))
            paths = scores[:, :, None] + jnp.minimum(own, 0)
            paths = jnp.where(jnp.exp(paths) >= self.floor, paths, -jnp.inf)
            parents = jnp.broadcast_to(parents[:, :, None], tokens.shape)
            tree = jax.vmap(_merge)(tree, *(x.reshape(batch, -1) for x in (tokens, parents, paths)))
            confidence = jnp.where(scores > -jnp.inf, jnp.exp(own[:, :, 0]), 0).max(axis=1)
            going = context.go_on(level, confidence, jnp.exp(paths.max(axis=(1, 2))))
            going &= level < context.limit
            return tree.replace(is_new=tree.is_new & going[:, None])

        def deepen(carry: tuple[Array, _Growth, Any]) -> tuple[Array, _Growth, Any]:
            level, tree, state = carry
            newest = jnp.where(tree.is_new, tree.scores, -jnp.inf)
            scores, wanted = lax.top_k(newest, min(self.width, self.size))
            logits, state = peek(state, draft := tree.draft, wanted, scores > -jnp.inf)
            adjusted = policy.adjust_block(logits, draft.tokens, draft.parent_nodes, wanted + 1)
            return level + 1, sprout(level, tree, wanted, scores, adjusted), state

        blank = jnp.zeros((batch, self.size), jnp.int32)
        none = _Growth(Draft(blank, blank[:, 0], parents=blank - 1), blank - jnp.inf, blank > 0)
        root = jnp.where(context.limit > 0, 0, -jnp.inf)[:, None]
        top = sprout(jnp.int32(1), none, blank[:, :1] - 1, root, policy.adjust(first)[:, None])
        first_carry = (jnp.int32(2), top, state)
        _, tree, state = lax.while_loop(lambda c: c[1].is_new.any(), deepen, first_carry)
        return tree.draft, state


def _merge(
    tree: _Growth, tokens: Int[Array, " n"], parents: Int[Array, " n"], scores: Float[Array, " n"]
) -> _Growth:
    """One row. No node scores above its parent, and the sort is stable, so parents come first."""
    size, scores = len(tree.scores), jnp.concatenate([tree.scores, scores])
    order = jnp.argsort(-scores, stable=True)
    kept, place = order[:size], jnp.argsort(order).astype(jnp.int32)
    is_real = scores[kept] > -jnp.inf
    parents = jnp.concatenate([jnp.asarray(tree.draft.parents), parents])[kept]
    draft = Draft(
        jnp.concatenate([tree.draft.tokens, tokens])[kept],
        is_real.sum(dtype=jnp.int32),
        parents=jnp.where(is_real & (parents >= 0), place[parents], -1),
    )
    return _Growth(draft, scores[kept], is_real & (kept >= size))
