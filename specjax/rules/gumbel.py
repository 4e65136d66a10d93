"""This module implements Gumbel coupling (Daliri et al., 2024).

Under it, a sampled text depends on its seed and not on the drafts.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.core import Draft, Purpose, Scores, Stream
from specjax.rules import tree_walk
from specjax.rules.base import AcceptanceRule, Decision, Logits
from specjax.rules.tree_walk import Nodes

_Carry = tuple[Nodes, Int[Array, " batch"], Int[Array, " batch"], Bool[Array, " batch"]]


class GumbelRule(AcceptanceRule):
    """`GumbelRule` draws every token from the target, and keeps a draft if it is that token.

    Each token takes one draw of the terminal stream, as in plain decoding, so a position gets the
    same Gumbel noise however the text was divided into rounds. The drafter samples with that same
    noise, which makes the two agree nearly as often as under `TokenRule`. The rule is exact.
    """

    exact = trees = True
    proposals = Purpose.TERMINAL

    def draw(
        self, stream: Stream, q: Logits, unused: Logits, index: Array, depth: Array
    ) -> tuple[Int[Array, " batch"], Logits]:
        """Draws a node of a tree with the noise that the target will use at its depth."""
        return stream.categorical(unused, depth), unused

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        """Draws tokens from the target for as long as the draft holds each one."""

        def advance(carry: _Carry) -> _Carry:
            node, depth, _, _ = carry  # a row that has ended draws its last token again
            token = terminal.categorical(tree_walk.at(scores.p, node), depth)
            child = tree_walk.first_child(draft, node, draft.tokens == token[:, None])
            return jnp.where(child > 0, child, node), depth + (child > 0), token, child > 0

        zero = jnp.zeros(len(scores.p), jnp.int32)
        first = (zero, zero, zero, zero == 0)
        node, _, token, _ = lax.while_loop(lambda carry: carry[3].any(), advance, first)
        decision = tree_walk.ending_at(draft, node, token)
        return decision.replace(
            draws=0 * decision.draws,
            terminal_draws=jnp.ones_like(decision.draws).cumsum(axis=1, dtype=jnp.int32),
            from_residual=jnp.zeros(len(node), bool),
        )
