"""This module holds rules that accept more drafts than an exact rule can.

They are faster, but the output no longer follows the target's distribution.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from specjax.core import Scores, Stream
from specjax.core.draft import Draft, probability
from specjax.coupling import capped_ratio
from specjax.rules import tree_walk
from specjax.rules.base import AcceptanceRule, Decision
from specjax.rules.token import up_to_first_failure
from specjax.support.validation import integer, real


class Lenient(AcceptanceRule):
    """`Lenient` keeps a draft with probability min(1, p / (lenience * q)), and is not exact.

    It is otherwise `TokenRule` on a chain (Leviathan et al., 2022, appendix A.5). A greedy row
    keeps a draft that is at least `lenience` times as likely as the target's best token.

    Attributes:
        lenience: Above 0 and at most 1. A lower value accepts more.
    """

    lenience: float = 0.5

    def check(self) -> None:
        """Raises ValueError if `lenience` is out of range."""
        real("lenience", self.lenience, minimum=1e-6, maximum=1)

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        """Keeps the drafts before the first that fails the lenient test, and draws a token."""
        p, q = draft.probabilities(scores.p)
        is_close = _gap_to_best(scores, draft) <= -jnp.log(self.lenience)
        is_greedy = scores.temperature[:, None] == 0
        chance = jnp.where(is_greedy, is_close, capped_ratio(p, self.lenience * q))
        passed = acceptance.bernoulli(jnp.where(draft.drafted, chance, 0))
        return up_to_first_failure(scores.p, draft, passed, terminal).replace(chances=chance)


class Relaxed(AcceptanceRule):
    """`Relaxed` keeps a draft that is among the target's likeliest tokens, and is not exact.

    This is the test of SpecDec (Xia et al., 2022). In a row that samples, a token that the settings
    rule out is never kept.

    Attributes:
        top: The draft must be among this many of the target's best tokens.
        gap: Its log-probability must be within this much of the best token's.
    """

    top: int = 5
    gap: float = 3.0

    trees = True

    def check(self) -> None:
        """Raises ValueError if `top` or `gap` is out of range."""
        integer("top", self.top, minimum=1, maximum=2**31 - 1)
        real("gap", self.gap, maximum=1e6)

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        """Keeps the longest path whose drafts all pass, and draws a token from the target."""
        soft, tokens = draft.scoring(scores.soft), draft.tokens[:, :, None]
        own = jnp.take_along_axis(soft, tokens, axis=2, mode="clip")
        earlier = jnp.arange(soft.shape[2])[None, None, :] < tokens
        rank = ((soft > own) | ((soft == own) & earlier)).sum(axis=2)
        passed = (rank < self.top) & (_gap_to_best(scores, draft) <= self.gap)
        is_allowed = (scores.temperature[:, None] == 0) | (draft.probabilities(scores.p)[0] > 0)
        return _longest_path(scores, draft, passed & is_allowed, terminal)


class Typical(AcceptanceRule):
    """`Typical` keeps a draft if p > min(epsilon, delta * exp(-entropy)), and is not exact.

    This is the typical acceptance of Medusa (Cai et al., 2024). The entropy is that of the target's
    distribution p. At temperature 0, p is a point mass, and only the greedy token passes.

    Attributes:
        epsilon: A draft that is likelier than this is always kept.
        delta: Scales the threshold that falls as the entropy rises.
    """

    epsilon: float = 0.09
    delta: float = 0.3

    trees = True

    def check(self) -> None:
        """Raises ValueError if `epsilon` or `delta` is out of range."""
        real("epsilon", self.epsilon, maximum=0.999)
        real("delta", self.delta, maximum=1e6)

    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        """Keeps the longest path whose drafts all pass, and draws a token from the target."""
        entropy = jax.scipy.special.entr(jax.nn.softmax(scores.p)).sum(axis=2)
        threshold = jnp.minimum(self.epsilon, self.delta * jnp.exp(-draft.scoring(entropy)))
        return _longest_path(scores, draft, draft.probabilities(scores.p)[0] > threshold, terminal)


def _gap_to_best(scores: Scores, draft: Draft) -> Array:
    """Returns how far each draft's log-probability is below that of the target's best token.

    For a greedy row this is measured at temperature 1. A draft of probability 0 gets infinity.
    """
    soft = draft.scoring(scores.soft)
    own = jnp.take_along_axis(soft, draft.tokens[:, :, None], axis=2, mode="clip")[:, :, 0]
    return jnp.where(probability(soft, draft.tokens) > 0, soft.max(axis=2) - own, jnp.inf)


def _longest_path(
    scores: Scores, draft: Draft, passed: Bool[Array, "batch k"], terminal: Stream
) -> Decision:
    """Keeps the longest path whose drafts all `passed`, and draws the next token from p.

    Of several such paths it takes the first.
    """
    ancestry, failed = draft.ancestry, ~tree_walk.by_node(passed & draft.drafted, True)
    lengths = jnp.where((ancestry & failed[:, None, :]).any(axis=2), 0, ancestry.sum(axis=2))
    node = jax.lax.argmax(lengths, 1, jnp.int32)
    decision = tree_walk.ending_at(draft, node, terminal.categorical(tree_walk.at(scores.p, node)))
    return decision.replace(draws=0 * decision.draws, from_residual=jnp.zeros(len(node), bool))
