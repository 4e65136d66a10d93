"""The draft length that the ledger expects to be fastest, which may be 0."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from specjax import ledger
from specjax.arguments import integer, real
from specjax.context import Feedback
from specjax.controllers.base import Controller, Price

_HOPE, _FIRST_TRIALS, _LEAST_TRIALS = 0.7, 3.0, 0.01


class Evidence(struct.PyTreeNode):
    """Fading counts of the drafts that were tested and accepted, and the rounds since the last."""

    trials: Float[Array, " batch"]
    accepted: Float[Array, " batch"]
    idle: Int[Array, " batch"]


class CostAware(Controller):
    """Takes the k with the highest `ledger.speedup` at the row's recent acceptance.

    Attributes:
        draft_cost: Of one draft, in passes of the target. By default the `Price`'s, as is the next.
        row_cost: Of verifying one more token.
        memory: The weight that evidence keeps from one round to the next.
        patience: After so many rounds without a draft, it tries one.
    """

    k: int = struct.field(pytree_node=False, default=8)
    draft_cost: float | None = struct.field(default=None, kw_only=True)
    row_cost: float | None = struct.field(default=None, kw_only=True)
    memory: float = struct.field(default=0.9, kw_only=True)
    patience: int = struct.field(default=12, kw_only=True)

    def check(self) -> None:
        real("memory", self.memory, maximum=1)
        integer("patience", self.patience, minimum=1, maximum=2**31 - 1)
        for name in "draft_cost", "row_cost":
            if (cost := getattr(self, name)) is not None:
                real(name, cost, maximum=1e6)

    def init(self, batch: int) -> Evidence:
        trials = jnp.full(batch, _FIRST_TRIALS, float)
        return Evidence(trials, _HOPE * trials, jnp.zeros(batch, jnp.int32))

    def limit(self, state: Evidence, price: Price) -> Int[Array, " batch"]:
        draft = price.draft if self.draft_cost is None else self.draft_cost
        row = price.row if self.row_cost is None else self.row_cost
        widths = np.array([(0, *price.widths)])
        k = np.arange(widths.size)[None, :]
        alpha = (state.accepted + _HOPE * _LEAST_TRIALS) / (state.trials + _LEAST_TRIALS)
        best = ledger.speedup(alpha[:, None], k, draft + row * widths / np.maximum(k, 1)).argmax(1)
        return jnp.maximum(best, state.idle >= self.patience)

    def observe(self, state: Evidence, feedback: Feedback) -> Evidence:
        # Drafts after a rejection are no trials. Paying for probes alone is a failed one.
        in_vain = (feedback.block.live.sum(axis=1) > 1) & (feedback.accepted == 0)
        trials = feedback.accepted + (feedback.rejected | in_vain)
        return Evidence(
            self.memory * state.trials + trials,
            self.memory * state.accepted + feedback.accepted,
            jnp.where(trials > 0, 0, state.idle + 1),
        )
