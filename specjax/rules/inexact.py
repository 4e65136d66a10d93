"""Rules that accept more drafts than is exact, and so change what the target would say."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from specjax.core.draft import Draft, probability
from specjax.core.randomness import Stream
from specjax.core.scores import Scores
from specjax.coupling import capped_ratio
from specjax.rules import tree_walk
from specjax.rules.base import AcceptanceRule, Decision
from specjax.rules.token import up_to_first_failure
from specjax.support.validation import integer, real


class Lenient(AcceptanceRule):
    """The token rule with u < p / (lenience * q) (Leviathan et al., 2022, appendix A.5).

    A greedy row keeps a draft that is at least `lenience` times as likely as the best token.
    """

    lenience: float = 0.5

    def check(self) -> None:
        real("lenience", self.lenience, minimum=1e-6, maximum=1)

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        p, q = draft.probabilities(scores.p)
        is_close = _shortfall(scores, draft) <= -jnp.log(self.lenience)
        is_greedy = scores.temperature[:, None] == 0
        chance = jnp.where(is_greedy, is_close, capped_ratio(p, self.lenience * q))
        passed = acceptance.bernoulli(jnp.where(draft.drafted, chance, 0))
        return up_to_first_failure(scores.p, draft, passed, terminal).replace(chances=chance)


class Relaxed(AcceptanceRule):
    """SpecDec's match (Xia et al., 2022): a draft among the target's `top` tokens is kept.

    Its log-probability must also be within `gap` of the best one's.
    """

    top: int = 5
    gap: float = 3.0

    trees = True

    def check(self) -> None:
        integer("top", self.top, minimum=1, maximum=2**31 - 1)
        real("gap", self.gap, maximum=1e6)

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        soft, tokens = draft.scoring(scores.soft), draft.tokens[:, :, None]
        own = jnp.take_along_axis(soft, tokens, axis=2, mode="clip")
        earlier = jnp.arange(soft.shape[2])[None, None, :] < tokens
        rank = ((soft > own) | ((soft == own) & earlier)).sum(axis=2)
        passed = (rank < self.top) & (_shortfall(scores, draft) <= self.gap)
        is_allowed = (scores.temperature[:, None] == 0) | (draft.probabilities(scores.p)[0] > 0)
        return _longest_path(scores, draft, passed & is_allowed, terminal)


class Typical(AcceptanceRule):
    """Medusa's (Cai et al., 2024): a draft is kept if p > min(epsilon, delta * exp(-entropy)).

    At temperature 0, p is a point mass and this is greedy matching.
    """

    epsilon: float = 0.09
    delta: float = 0.3

    trees = True

    def check(self) -> None:
        real("epsilon", self.epsilon, maximum=0.999)
        real("delta", self.delta, maximum=1e6)

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        entropy = jax.scipy.special.entr(jax.nn.softmax(scores.p)).sum(axis=2)
        bar = jnp.minimum(self.epsilon, self.delta * jnp.exp(-draft.scoring(entropy)))
        return _longest_path(scores, draft, draft.probabilities(scores.p)[0] > bar, terminal)


def _shortfall(scores: Scores, draft: Draft) -> Array:
    """How far each draft's log-probability is below the best, before any argmax."""
    soft = draft.scoring(scores.soft)
    own = jnp.take_along_axis(soft, draft.tokens[:, :, None], axis=2, mode="clip")[:, :, 0]
    return jnp.where(probability(soft, draft.tokens) > 0, soft.max(axis=2) - own, jnp.inf)


def _longest_path(
    scores: Scores, draft: Draft, passed: Bool[Array, "batch k"], terminal: Stream
) -> Decision:
    """Keeps the first of the longest paths that passed throughout, and then draws from p."""
    ancestry, failed = draft.ancestry, ~tree_walk.by_node(passed & draft.drafted, True)
    lengths = jnp.where((ancestry & failed[:, None, :]).any(axis=2), 0, ancestry.sum(axis=2))
    node = jax.lax.argmax(lengths, 1, jnp.int32)
    decision = tree_walk.ending_at(draft, node, terminal.categorical(tree_walk.at(scores.p, node)))
    return decision.replace(draws=0 * decision.draws, from_residual=jnp.zeros(len(node), bool))
