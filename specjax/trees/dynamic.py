"""This module grows trees where the drafter is most confident (EAGLE-2; Li et al., 2024)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.core import Context, Draft, Extent, Stream
from specjax.sampling.temperature import soften
from specjax.support.validation import MAX_K, integer, real
from specjax.trees.base import Peek, Shape


class _Beam(struct.PyTreeNode):
    """A `_Beam` holds the best nodes found so far, with the best first.

    Attributes:
        draft: The nodes as a tree.
        scores: The log-probability of each node's whole path, or -inf for an empty place.
        is_new: Whether the node was added by the last step, and so may be expanded by the next.
    """

    draft: Draft
    scores: Float[Array, "batch size"]
    is_new: Bool[Array, "batch size"]


class Dynamic(Shape):
    """A `Dynamic` tree holds the paths that the drafter finds likeliest, by beam search.

    Each step takes the `width` best of the newest nodes, adds the `width` best children of each,
    and keeps the `size` best nodes overall. Nothing is sampled, so each draft's distribution q is a
    point mass. That suits greedy decoding, and is exact at any temperature.

    Attributes:
        size: The most drafts in the tree.
        depth: The most drafts on one path.
        width: How many nodes are expanded in each step, and how many children each one gets.
        floor: Paths whose probability under the drafter is below this are left out.
    """

    size: int = struct.field(pytree_node=False, default=8)
    depth: int = struct.field(pytree_node=False, default=6, kw_only=True)
    width: int = struct.field(pytree_node=False, default=3, kw_only=True)
    floor: float = struct.field(default=0.0, kw_only=True)

    def check(self) -> None:
        """Raises ValueError if a field is out of range."""
        for name in "size", "depth", "width":
            integer(f"the tree's {name}", getattr(self, name), minimum=1, maximum=MAX_K)
        real("the tree's floor", self.floor, maximum=1)

    def extent(self, k: int | None) -> Extent:
        """Returns a size of `size` drafts, with a depth of at most `depth` and `k`."""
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
        """Searches for the likeliest paths, and returns them with the drafter's next state."""
        policy, batch = context.policy, len(first)

        def expand(
            level: Array, tree: _Beam, parents: Array, scores: Array, adjusted: Array
        ) -> _Beam:
            """Adds the best children of `parents` to the beam, and marks those to expand next."""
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

        def deepen(carry: tuple[Array, _Beam, Any]) -> tuple[Array, _Beam, Any]:
            level, tree, state = carry
            newest = jnp.where(tree.is_new, tree.scores, -jnp.inf)
            scores, wanted = lax.top_k(newest, min(self.width, self.size))
            logits, state = peek(state, draft := tree.draft, wanted, scores > -jnp.inf)
            adjusted = policy.adjust_block(logits, draft.tokens, draft.parent_nodes, wanted + 1)
            return level + 1, expand(level, tree, wanted, scores, adjusted), state

        blank = jnp.zeros((batch, self.size), jnp.int32)
        empty = _Beam(Draft(blank, blank[:, 0], parents=blank - 1), blank - jnp.inf, blank > 0)
        root = jnp.where(context.limit > 0, 0, -jnp.inf)[:, None]
        top = expand(jnp.int32(1), empty, blank[:, :1] - 1, root, policy.adjust(first)[:, None])
        carry = (jnp.int32(2), top, state)
        _, tree, state = lax.while_loop(lambda c: c[1].is_new.any(), deepen, carry)
        return tree.draft, state


def _merge(
    tree: _Beam, tokens: Int[Array, " n"], parents: Int[Array, " n"], scores: Float[Array, " n"]
) -> _Beam:
    """Returns one row's beam with the candidates added, cut back to its best nodes.

    No node scores above its parent and the sort is stable, so parents stay ahead of their children.
    """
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
    return _Beam(draft, scores[kept], is_real & (kept >= size))
