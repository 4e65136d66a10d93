"""This module defines `Tree`, a tree of drafts with a fixed shape and sampled tokens."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.core import Context, Extent, Stream
from specjax.core.draft import Draft, point_mass, probability
from specjax.sampling.temperature import soften, temper
from specjax.support.validation import MAX_K, integer, is_list, plain
from specjax.trees.base import Peek, Shape

Logits = Float[Array, "batch vocab"]
_Carry = tuple[Int[Array, ""], Draft, Bool[Array, " batch"], Float[Array, " batch"], Any]


class Tree(Shape):
    """A `Tree` has the same shape in every round, and samples its tokens from the drafter.

    Attributes:
        parents: For each draft, the index of the earlier draft that it follows, or -1 if it follows
            the frontier, the last token of the text. The drafts are renumbered in breadth-first
            order. Siblings keep their order, which is the order in which they are drawn.
    """

    parents: tuple[int, ...] = struct.field(pytree_node=False)

    def __post_init__(self) -> None:
        given = plain(self.parents)
        if not is_list(given) or not 1 <= len(given) <= MAX_K:
            raise ValueError(f"a tree needs a list of 1 to {MAX_K} parents, not {given!r:.60}")
        for index, parent in enumerate(given):
            integer(f"the parent of draft {index}", parent, minimum=-1, maximum=index - 1)
        order = [-1]
        for node in order:
            order += [index for index, parent in enumerate(given) if parent == node]
        vars(self)["parents"] = tuple(order.index(given[node]) - 1 for node in order[1:])

    @classmethod
    def of(cls, children: Sequence[int]) -> Self:
        """Returns the tree in which every node at depth d has `children[d]` children.

        The frontier is at depth 0, so `Tree.of([3, 2])` has 3 + 6 drafts.
        """
        if not is_list(children := plain(children)) or not children:
            raise ValueError(f"tree must list the children at each depth, not {children!r:.60}")
        counts = [integer("each number in tree", n, minimum=1) for n in children]
        if len(counts) > MAX_K or sum(itertools.accumulate(counts, operator.mul)) > MAX_K:
            raise ValueError(f"the tree {children!r:.60} has more than {MAX_K} drafts")
        parents: list[int] = []
        level = range(-1, 0)
        for count in counts:
            parents += [node for node in level for _ in range(count)]
            level = range(level.stop, len(parents))
        return cls(tuple(parents))

    @property
    def depths(self) -> list[int]:
        """Returns the depth of each draft. A child of the frontier has depth 1."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent < 0 else depths[parent] + 1)
        return depths

    def extent(self, k: int | None) -> Extent:
        """Returns the depth and the number of drafts, without any that lie deeper than `k`."""
        depths = [depth for depth in self.depths if k is None or depth <= k]
        return Extent(max(depths, default=0), len(depths), branches=True)

    def grow(
        self, first: Logits, peek: Peek, state: Any, context: Context, stream: Stream
    ) -> tuple[Draft, Any]:
        """Samples the tree level by level, and returns it with the drafter's next state."""
        (batch, vocab_size), k, policy = first.shape, context.k, context.policy
        starts, inner, place = map(jnp.asarray, self._levels(context.extent.depth))
        parents = jnp.array(self.parents[:k], jnp.int32)

        def draw_level(
            level: Int[Array, ""],
            draft: Draft,
            growing: Bool[Array, " batch"],
            path: Float[Array, " batch"],
            adjusted: Float[Array, "batch inner vocab"],
        ) -> tuple[Draft, Bool[Array, " batch"], Float[Array, " batch"]]:
            """Draws the children of one level's nodes, and returns which rows go deeper."""
            q, soft = (
                temper(adjusted, policy.settings),
                soften(adjusted, policy.settings.temperature),
            )

            def child(i: Array, carry: tuple[Draft, Array]) -> tuple[Draft, Array]:
                draft, confidence = carry
                earlier = (parents == parents[i]) & (jnp.arange(k) < i)
                taken = jnp.where(earlier[None, :], draft.tokens, vocab_size)
                unused = _without_taken(taken, q[:, place[i]], soft[:, place[i]], growing)
                is_drawn = growing & (policy.settings.temperature > 0)
                whole = jnp.where(is_drawn[:, None], q[:, place[i]], unused)
                token, drawn_from = context.draw(stream, whole, unused, i, level)
                draft = draft.replace(
                    tokens=draft.tokens.at[:, i].set(token),
                    count=draft.count + growing,
                    logits=draft.dense_logits.at[:, i].set(drawn_from),
                )
                return draft, jnp.maximum(confidence, probability(soft[:, place[i]], token))

            carry = (draft, jnp.zeros(batch, soft.dtype))
            draft, confidence = lax.fori_loop(starts[level], starts[level + 1], child, carry)
            sure = context.go_on(level + 1, confidence, path := path * confidence.astype(float))
            return draft, growing & sure & (level + 1 < context.limit), path

        def deepen(carry: _Carry) -> _Carry:
            level, draft, growing, path, state = carry
            wanted = jnp.tile(jnp.maximum(inner[level], 0)[None, :], (batch, 1))
            live = growing[:, None] & (inner[level] >= 0)[None, :]
            logits, state = peek(state, draft, wanted, live)
            adjusted = policy.adjust_block(logits, draft.tokens, draft.parent_nodes, wanted + 1)
            return level + 1, *draw_level(level, draft, growing, path, adjusted), state

        empty = Draft(
            jnp.zeros((batch, k), jnp.int32),
            jnp.zeros(batch, jnp.int32),
            jnp.zeros((batch, k, vocab_size)),
            jnp.tile(parents[None, :], (batch, 1)),
        )
        root = policy.adjust(first)[:, None]
        top = draw_level(jnp.int32(0), empty, context.limit > 0, jnp.ones(batch), root)
        carry = lax.while_loop(lambda carry: carry[2].any(), deepen, (jnp.int32(1), *top, state))
        return carry[1], carry[4]

    def _levels(self, depth: int) -> tuple[Int[np.ndarray, "..."], ...]:
        """Returns three tables that describe the first `depth` levels.

        They hold the index of each level's first draft; each level's distinct parents, padded with
        -1; and for each draft, the position of its parent among those.
        """
        starts = np.searchsorted(self.depths, np.arange(1, depth + 2))
        levels = [sorted(set(self.parents[a:b])) for a, b in itertools.pairwise(starts)]
        width = max(map(len, levels))
        inner = [[*level, *[-1] * (width - len(level))] for level in levels]
        pairs = zip(self.parents[: starts[-1]], self.depths, strict=False)
        place = [levels[own - 1].index(parent) for parent, own in pairs]
        return tuple(np.array(table, np.int32) for table in (starts, inner, place))


def _without_taken(
    taken: Int[Array, "batch k"], q: Logits, soft: Logits, live: Bool[Array, " batch"]
) -> Logits:
    """Returns the logits `q` without the tokens that earlier siblings have taken.

    If q has no other token, as in greedy decoding, or if the row is not live, the result is a point
    mass on the best remaining token of `soft`.
    """
    rows = jnp.arange(len(q))[:, None]
    q, soft = (logits.at[rows, taken].set(-jnp.inf, mode="drop") for logits in (q, soft))
    best = point_mass(soft.argmax(axis=1), q.shape[1]).astype(q.dtype)
    return jnp.where((live & (q > -jnp.inf).any(axis=1))[:, None], q, best)
