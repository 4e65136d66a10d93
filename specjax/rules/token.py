"""This module implements token verification (Leviathan et al., 2022; Chen et al., 2023).

It is the standard rule of speculative sampling. Its forms for trees are here too.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.core import Draft, Scores, Stream
from specjax.coupling import capped_ratio
from specjax.rules import tree_walk
from specjax.rules.base import AcceptanceRule, Decision, Logits
from specjax.rules.tree_walk import Nodes, Probabilities

NodeLogits = Float[Array, "batch k+1 vocab"]
_Carry = tuple[Nodes, Nodes, Probabilities, Float[Array, "batch k+1"]]


class TokenRule(AcceptanceRule):
    """`TokenRule` keeps each draft with probability min(1, p/q), until one fails.

    The failed draft is replaced by a draw from the residual max(p - q, 0). If none fails, a bonus
    token is drawn from p. In a tree, a failed draft's next sibling is first tried against the
    residual. The rule is exact, and at temperature 0 it keeps the drafts that are the target's
    greedy tokens.
    """

    exact = trees = True

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        """Tests the drafts in order, and draws the correction or the bonus token."""
        if draft.parents is not None:
            return _decide_tree(scores.p, draft, acceptance, terminal)
        ratio = capped_ratio(*draft.probabilities(scores.p))
        passed = acceptance.bernoulli(jnp.where(draft.drafted, ratio, 0))
        return up_to_first_failure(scores.p, draft, passed, terminal)


class Sequoia(TokenRule):
    """`Sequoia` is `TokenRule` for siblings sampled without replacement (Chen et al., 2024).

    It refuses a tree whose nodes are picked by their scores.
    """

    needs_sampled_children = True


class SpecInfer(TokenRule):
    """`SpecInfer` is `TokenRule` for siblings that are independent draws, and so may repeat.

    This is the multi-step sampling of Miao et al. (2023). It refuses a tree whose nodes are picked
    by their scores.
    """

    needs_sampled_children = True

    def draw(
        self, stream: Stream, q: Logits, unused: Logits, index: Array, depth: Array
    ) -> tuple[Int[Array, " batch"], Logits]:
        """Draws a node of a tree from the whole of q, whatever its siblings drew."""
        return stream.categorical(q, index), q


def up_to_first_failure(
    p: NodeLogits, draft: Draft, passed: Bool[Array, "batch k"], terminal: Stream
) -> Decision:
    """Keeps a chain's drafts before the first that has not `passed`, and draws the next token.

    That token comes from the residual max(p - q, 0), or from p if all drafts passed. The decision
    reports one acceptance draw for each draft.
    """
    rows, position = jnp.arange(len(p)), jnp.arange(p.shape[1], dtype=jnp.int32)[None, :]
    accepted = jnp.cumprod(passed, axis=1).sum(axis=1, dtype=jnp.int32)

    # Where nothing was rejected q is absent, and the residual is p itself.
    rejected = accepted < draft.count
    if draft.logits is None:
        q = jnp.where(rejected, jnp.pad(draft.tokens, ((0, 0), (0, 1)))[rows, accepted], -1)
    else:
        q = jnp.where(rejected[:, None], draft.logits[rows, accepted], -jnp.inf)
    token = terminal.residual(p[rows, accepted], q)
    draws = jnp.minimum(position + 1, draft.count[:, None])
    return Decision(accepted, token, draws, from_residual=rejected)


def _decide_tree(p: NodeLogits, draft: Draft, acceptance: Stream, terminal: Stream) -> Decision:
    """Walks down a tree, testing each node's children in turn until one passes or all fail."""

    def test(carry: _Carry) -> _Carry:
        # The last accepted node, its child to test, what is left of its p, and the ratios so far.
        node, child, left, chances = carry
        q, under_p, under_q = tree_walk.proposal(draft, child, left)
        ratio = jnp.where(child > 0, capped_ratio(under_p, under_q), 0)
        chances = chances.at[jnp.arange(len(p)), child].set(ratio)
        passed = acceptance.bernoulli(ratio[:, None], jnp.maximum(child - 1, 0))[:, 0]
        residual, _ = tree_walk.excess(left, q, jnp.ones_like(ratio))
        left = jnp.where((child > 0)[:, None], residual, left)
        left = jnp.where(passed[:, None], jax.nn.softmax(tree_walk.at(p, child)), left)
        node = jnp.where(passed, child, node)
        return (
            node,
            jnp.where(child > 0, tree_walk.next_child(draft, node, child), 0),
            left,
            chances,
        )

    root = jnp.zeros(len(p), jnp.int32)
    child, left = tree_walk.next_child(draft, root, root), jax.nn.softmax(p[:, 0])
    first = (root, child, left, tree_walk.untested(draft, p.dtype))
    node, _, left, chances = lax.while_loop(lambda carry: carry[1].any(), test, first)
    decision = tree_walk.ending_at(draft, node, terminal.categorical(jnp.log(left)))
    return decision.replace(chances=chances[:, 1:])
