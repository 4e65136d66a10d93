"""The default controller: it drafts while that is expected to pay, which may be not at all."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.controllers.base import Controller, Outlook, Price
from specjax.controllers.closed_forms import expected_tokens
from specjax.core.context import DEFAULT_K, Feedback
from specjax.support.validation import MAX_K, integer, real

_HOPE, _FIRST_TRIALS, _LEAST_TRIALS = 0.7, 5.0, 0.01
_OFTEN_WRONG = 0.2  # the doubts of a drafter that is rejected less often count for less


class Evidence(struct.PyTreeNode):
    """Fading counts of the drafts that were tested and accepted, and the rounds since the last."""

    trials: Float[Array, " batch"]
    accepted: Float[Array, " batch"]
    idle: Int[Array, " batch"]
    is_first: Bool[Array, " batch"]

    @property
    def alpha(self) -> Float[Array, " batch"]:
        return (self.accepted + _HOPE * _LEAST_TRIALS) / (self.trials + _LEAST_TRIALS)


class CostAware(Controller):
    """Drafts one more token while that should raise `ledger.speedup`.

    It goes by the row's recent acceptance, and in a greedy row by the drafter's confidence too.
    The probability of a sampled draft says little about its acceptance.

    Attributes:
        start: The drafts of the first round, whatever they cost.
        draft_cost: Of one draft, in passes of the target. By default the `Price`'s, as is the next.
        row_cost: Of verifying one more token.
        memory: The weight that evidence keeps from one round to the next.
        patience: After so many rounds without a draft, it tries one.
    """

    k: int = struct.field(pytree_node=False, default=8)
    start: int = struct.field(default=DEFAULT_K, kw_only=True)
    draft_cost: float | None = struct.field(default=None, kw_only=True)
    row_cost: float | None = struct.field(default=None, kw_only=True)
    memory: float = struct.field(default=0.9, kw_only=True)
    patience: int = struct.field(default=12, kw_only=True)

    def check(self) -> None:
        integer("start", self.start, minimum=1, maximum=MAX_K)
        real("memory", self.memory, maximum=1)
        integer("patience", self.patience, minimum=1, maximum=2**31 - 1)
        for name in "draft_cost", "row_cost":
            if (cost := getattr(self, name)) is not None:
                real(name, cost, maximum=1e6)

    def init(self, batch: int) -> Evidence:
        trials = jnp.full(batch, _FIRST_TRIALS, float)
        return Evidence(trials, _HOPE * trials, jnp.zeros(batch, jnp.int32), jnp.ones(batch, bool))

    def limit(self, state: Evidence, price: Price) -> Int[Array, " batch"]:
        # Acceptance comes in runs, so where drafting pays at all there is room for a lucky one.
        pays = self._speedups(state.alpha, price).argmax(axis=1) > 0
        room = self._speedups(1 - (1 - state.alpha) ** 2, price).argmax(axis=1)
        limit = jnp.where(pays, room, state.idle >= self.patience)
        return jnp.where(state.is_first, self.start, limit)

    def go_on(self, state: Evidence, price: Price, outlook: Outlook) -> Bool[Array, " batch"]:
        alpha, costs = state.alpha, self._costs(price)
        believed = outlook.path ** jnp.minimum(1, (1 - alpha) / _OFTEN_WRONG)
        gain = alpha * jnp.where(outlook.greedy, believed, alpha**outlook.drafts)
        cost = jnp.diff(costs).at[outlook.drafts].get(mode="clip")
        return state.is_first | (gain > cost * self._speedups(alpha, price).max(axis=1))

    def observe(self, state: Evidence, feedback: Feedback) -> Evidence:
        # Drafts after a rejection are no trials. Paying for probes alone is a failed one.
        in_vain = (feedback.block.live.sum(axis=1) > 1) & (feedback.accepted == 0)
        trials = feedback.accepted + (feedback.rejected | in_vain)
        return Evidence(
            self.memory * state.trials + trials,
            self.memory * state.accepted + feedback.accepted,
            jnp.where(trials > 0, 0, state.idle + 1),
            jnp.zeros_like(state.is_first),
        )

    def _costs(self, price: Price) -> Float[Array, " k+1"]:
        """Of a round with each number of drafts from 0 on."""
        draft = price.draft if self.draft_cost is None else self.draft_cost
        widths, (edge, drop) = jnp.array((0, *price.widths)), price.cliff
        if self.row_cost is None:
            verifying = price.row * widths + drop * (1 + widths >= edge)
        else:
            verifying = self.row_cost * widths
        return 1 + draft * jnp.arange(len(widths)) + verifying

    def _speedups(self, alpha: Float[Array, " batch"], price: Price) -> Float[Array, "batch k+1"]:
        costs = self._costs(price)[None, :]
        return expected_tokens(alpha[:, None], np.arange(costs.size)[None, :]) / costs
