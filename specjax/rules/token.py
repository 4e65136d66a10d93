"""Token verification (Leviathan et al., 2022; Chen et al., 2023)."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.coupling import capped_ratio
from specjax.drafters import Draft
from specjax.randomness import Stream
from specjax.rules.base import AcceptanceRule, Decision


class TokenRule(AcceptanceRule):
    """Keeps each draft with probability min(1, p/q), up to the first that fails.

    The failed one is replaced by a draw from the residual max(p - q, 0). If none fails, a bonus
    token is drawn from p. At temperature 0 this is matching the target's greedy tokens.
    """

    exact = True

    def decide(
        self, p: Float[Array, "batch k+1 vocab"], draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        if draft.parents is not None:
            raise ValueError("the token rule verifies chains, and this draft is a tree")
        rows, position = jnp.arange(len(p)), jnp.arange(p.shape[1], dtype=jnp.int32)[None, :]
        drafted = position < draft.count[:, None]

        ratio = capped_ratio(*draft.probabilities(p))
        passed = acceptance.bernoulli(jnp.where(drafted[:, :-1], ratio, 0))
        accepted = jnp.cumprod(passed, axis=1).sum(axis=1, dtype=jnp.int32)

        # Where nothing was rejected q is absent, and the residual is p itself.
        rejected = drafted[rows, accepted]
        if draft.logits is None:
            q = jnp.where(rejected, jnp.pad(draft.tokens, ((0, 0), (0, 1)))[rows, accepted], -1)
        else:
            q = jnp.where(rejected[:, None], draft.logits[rows, accepted], -jnp.inf)
        token = terminal.residual(p[rows, accepted], q)
        draws = jnp.minimum(position + 1, draft.count[:, None])
        return Decision(accepted, token, draws, from_residual=rejected)
