"""This module defines the default controller, which drafts only while that is expected to pay."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.controllers.base import Controller, Outlook, Price
from specjax.controllers.closed_forms import expected_tokens
from specjax.core import DEFAULT_K, Feedback
from specjax.support.validation import MAX_K, integer, real

# A row starts as if `_FIRST_TRIALS` drafts had been accepted at the rate `_PRIOR`. Those fade, but
# `_LEAST_TRIALS` more always count, so the estimate returns to `_PRIOR` while nothing is drafted.
_PRIOR, _FIRST_TRIALS, _LEAST_TRIALS = 0.7, 5.0, 0.01
# If fewer than this share of a drafter's drafts are rejected, its low confidence is discounted.
_OFTEN_WRONG = 0.2


class Evidence(struct.PyTreeNode):
    """`Evidence` is the state of `CostAware`: each row's recent record of acceptances.

    Attributes:
        trials: The number of drafts that were tested, with older rounds counting for less.
        accepted: The number of those that were accepted, weighted in the same way.
        idle: The number of rounds since a draft was last tested.
        is_first: Whether the row has yet to run its first round.
    """

    trials: Float[Array, " batch"]
    accepted: Float[Array, " batch"]
    idle: Int[Array, " batch"]
    is_first: Bool[Array, " batch"]

    @property
    def alpha(self) -> Float[Array, " batch"]:
        """Returns the estimated probability that a draft is accepted."""
        return (self.accepted + _PRIOR * _LEAST_TRIALS) / (self.trials + _LEAST_TRIALS)


class CostAware(Controller):
    """`CostAware` drafts one more token for as long as that should raise the speed-up.

    It estimates `ledger.speedup` from the row's recent acceptance rate, and may choose no drafts at
    all. In a greedy row it uses the drafter's confidence too. In a row that samples it does not,
    since the probability of a sampled draft says little about its acceptance.

    Attributes:
        k: The most drafts in a round.
        start: The number of drafts in the first round, whatever they cost.
        draft_cost: The cost of one draft, in passes of the target. None takes it from the `Price`.
        row_cost: The cost of verifying one more token. None takes it, and any cliff in the cost,
            from the `Price`.
        memory: The factor by which the counts of earlier rounds shrink in each round.
        patience: After this many rounds without a draft, it tries one again.
    """

    k: int = struct.field(pytree_node=False, default=8)
    start: int = struct.field(default=DEFAULT_K, kw_only=True)
    draft_cost: float | None = struct.field(default=None, kw_only=True)
    row_cost: float | None = struct.field(default=None, kw_only=True)
    memory: float = struct.field(default=0.9, kw_only=True)
    patience: int = struct.field(default=12, kw_only=True)

    def check(self) -> None:
        """Raises ValueError if a field is out of range."""
        integer("start", self.start, minimum=1, maximum=MAX_K)
        real("memory", self.memory, maximum=1)
        integer("patience", self.patience, minimum=1, maximum=2**31 - 1)
        for name in "draft_cost", "row_cost":
            if (cost := getattr(self, name)) is not None:
                real(name, cost, maximum=1e6)

    def init(self, batch: int) -> Evidence:
        """Returns a state that assumes a fair acceptance rate until there is evidence."""
        trials = jnp.full(batch, _FIRST_TRIALS, float)
        return Evidence(trials, _PRIOR * trials, jnp.zeros(batch, jnp.int32), jnp.ones(batch, bool))

    def limit(self, state: Evidence, price: Price) -> Int[Array, " batch"]:
        """Returns a generous number of drafts if drafting should pay, and otherwise 0.

        The first round gets `start`, and a row that has been idle for `patience` rounds gets 1.
        """
        # Acceptances come in runs. So if drafting pays at all, allow the k that is best at an
        # optimistic rate, and leave it to `go_on` to stop sooner.
        pays = self._speedups(state.alpha, price).argmax(axis=1) > 0
        room = self._speedups(1 - (1 - state.alpha) ** 2, price).argmax(axis=1)
        limit = jnp.where(pays, room, state.idle >= self.patience)
        return jnp.where(state.is_first, self.start, limit)

    def go_on(self, state: Evidence, price: Price, outlook: Outlook) -> Bool[Array, " batch"]:
        """Returns whether the tokens expected from one more draft are worth its cost."""
        alpha, costs = state.alpha, self._costs(price)
        believed = outlook.path ** jnp.minimum(1, (1 - alpha) / _OFTEN_WRONG)
        gain = alpha * jnp.where(outlook.greedy, believed, alpha**outlook.drafts)
        cost = jnp.diff(costs).at[outlook.drafts].get(mode="clip")
        return state.is_first | (gain > cost * self._speedups(alpha, price).max(axis=1))

    def observe(self, state: Evidence, feedback: Feedback) -> Evidence:
        """Returns the state with this round's tested and accepted drafts counted."""
        # Drafts after a rejection were not tested, so they do not count. A round that verified
        # extra tokens and accepted none counts as one failure, even if they were all probes.
        wasted = (feedback.block.live.sum(axis=1) > 1) & (feedback.accepted == 0)
        trials = feedback.accepted + (feedback.rejected | wasted)
        return Evidence(
            self.memory * state.trials + trials,
            self.memory * state.accepted + feedback.accepted,
            jnp.where(trials > 0, 0, state.idle + 1),
            jnp.zeros_like(state.is_first),
        )

    def _costs(self, price: Price) -> Float[Array, " k+1"]:
        """Returns the cost of a round with 0, 1, ..., k drafts, in passes of the target."""
        draft = price.draft if self.draft_cost is None else self.draft_cost
        price = price if self.row_cost is None else Price(draft, self.row_cost, price.widths)
        widths, (edge, extra) = jnp.array((0, *price.widths)), price.cliff
        verifying = price.row * widths + extra * (1 + widths >= edge)
        return 1 + draft * jnp.arange(len(widths)) + verifying

    def _speedups(self, alpha: Float[Array, " batch"], price: Price) -> Float[Array, "batch k+1"]:
        """Returns each row's expected speed-up with 0, 1, ..., k drafts."""
        costs = self._costs(price)[None, :]
        return expected_tokens(alpha[:, None], np.arange(costs.size)[None, :]) / costs
