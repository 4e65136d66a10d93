"""Gumbel coupling (Daliri et al., 2024): a text that depends on its seed, and not on its drafts."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.core.draft import Draft
from specjax.core.randomness import Purpose, Stream
from specjax.core.scores import Scores
from specjax.rules import tree_walk
from specjax.rules.base import AcceptanceRule, Decision, Logits
from specjax.rules.tree_walk import Nodes

_Carry = tuple[Nodes, Int[Array, " batch"], Int[Array, " batch"], Bool[Array, " batch"]]


class GumbelRule(AcceptanceRule):
    """Draws every token from p, and keeps a draft if it is that token.

    The terminal counter moves once for each token, as in plain decoding, so each position has one
    noise whatever the rounds were. The drafter draws with that same noise, which makes the two
    agree nearly as often as under the token rule.
    """

    exact = trees = True
    proposals = Purpose.TERMINAL

    def draw(
        self, stream: Stream, q: Logits, unused: Logits, index: Array, depth: Array
    ) -> tuple[Int[Array, " batch"], Logits]:
        return stream.categorical(unused, depth), unused

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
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
