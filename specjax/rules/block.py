"""This module implements block verification (Sun et al., 2024).

On trees the same rule is known as traversal verification (arXiv 2505.12398).
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float

from specjax.core import Draft, Scores, Stream
from specjax.coupling import capped_ratio
from specjax.rules import tree_walk
from specjax.rules.base import AcceptanceRule, Decision
from specjax.rules.tree_walk import Nodes, at


class _Traversal(struct.PyTreeNode):
    """A `_Traversal` is the state of a depth-first walk through each row's draft.

    Attributes:
        node: The node that the walk is at.
        after: The children of `node` up to this node have been dealt with.
        weights: For each node entered, the probability with which its whole path would be kept.
        left: What remains of each node's p, after those of its children that have failed.
        chances: The weight that each node was tested with, or -1 if it was not tested.
        done: Whether the row has kept a path, or has none left to try.
    """

    node: Nodes
    after: Nodes
    weights: Float[Array, "batch k+1"]
    left: Float[Array, "batch k+1 vocab"]
    chances: Float[Array, "batch k+1"]
    done: Bool[Array, " batch"]


class BlockRule(AcceptanceRule):
    """`BlockRule` tests whole paths, longest first, so a likely draft can save an unlikely one.

    A path's weight is min(1, w * p/q), where w is the weight of the path without its last draft.
    The path is kept with that probability. If it fails, its parent's weight and p shrink to what
    the failure leaves of them. The rule is exact, and on average it never accepts fewer drafts than
    `TokenRule`.
    """

    exact = trees = True

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        """Keeps the first path that passes in a depth-first walk, and draws the next token."""
        rows, width = jnp.arange(len(scores.p)), scores.p.shape[1]
        parents = tree_walk.by_node(draft.parent_nodes)

        def move(visit: _Traversal) -> _Traversal:
            """Goes down to the next child, or else tests this node and goes up if it fails."""
            child = tree_walk.next_child(draft, visit.node, visit.after)
            descends = ~visit.done & (child > 0)
            tested = ~visit.done & ~descends & (visit.node > 0)
            chance = jnp.where(tested, at(visit.weights, visit.node), 0)
            passed = acceptance.bernoulli(chance[:, None], jnp.maximum(visit.node - 1, 0))[:, 0]
            chances = visit.chances.at[rows, jnp.where(tested, visit.node, 0)].set(chance)
            climbs = tested & ~passed

            # Either move crosses the edge between a `lower` node and its parent.
            lower = jnp.where(descends, child, visit.node)
            upper = at(parents, lower)
            weight, left = at(visit.weights, upper), at(visit.left, upper)
            q, under_p, under_q = tree_walk.proposal(draft, lower, left)
            residual, mass = tree_walk.excess(left, q, weight)
            shrunk = mass / jnp.where(mass > 0, mass + (1 - weight), 1)
            weight = jnp.where(descends, capped_ratio(weight * under_p, under_q), shrunk)

            node = jnp.select([descends, climbs], [lower, upper], visit.node)
            moved = descends | climbs
            weights = visit.weights.at[rows, jnp.where(moved, node, width)].set(weight, mode="drop")
            lefts = visit.left.at[rows, jnp.where(climbs, node, width)].set(residual, mode="drop")
            return _Traversal(node, lower, weights, lefts, chances, ~moved)

        root, p = jnp.zeros(len(rows), jnp.int32), jax.nn.softmax(scores.p)
        weights, chances = jnp.ones(p.shape[:2], p.dtype), tree_walk.untested(draft, p.dtype)
        first = _Traversal(root, root, weights, p, chances, draft.count == 0)
        last = lax.while_loop(lambda visit: ~visit.done.all(), move, first)
        token = terminal.categorical(jnp.log(at(last.left, last.node)))
        return tree_walk.ending_at(draft, last.node, token).replace(chances=last.chances[:, 1:])
