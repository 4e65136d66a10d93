"""The draft length that the ledger expects to be fastest, which may be 0."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from specjax import ledger
from specjax.arguments import integer, real
from specjax.context import Feedback
from specjax.controllers.base import Controller
from specjax.drafters import Drafter
from specjax_models import Model

# What one more token adds to a pass of the target. Accelerators have arithmetic to spare.
_ROW_COSTS = {"cpu": 0.08}
_ACCELERATOR_ROW_COST = 0.01

_HOPE, _FIRST_TRIALS, _LEAST_TRIALS = 0.7, 3.0, 0.01


class Evidence(struct.PyTreeNode):
    """Fading counts of the drafts that were tested and accepted, and the rounds since the last."""

    trials: Float[Array, " batch"]
    accepted: Float[Array, " batch"]
    idle: Int[Array, " batch"]


class CostAware(Controller):
    """Takes `ledger.best_k` for the row's recent acceptance. It reads no clock.

    Attributes:
        draft_cost: Of one draft, in passes of the target. By default the drafter's `cost`.
        row_cost: Of verifying one more token. By default 0.08 on a CPU, and else 0.01.
        memory: The weight that evidence keeps from one round to the next.
        patience: After so many rounds without a draft, it tries one.
    """

    k: int = struct.field(pytree_node=False, default=8)
    draft_cost: float | None = struct.field(default=None, kw_only=True)
    row_cost: float | None = struct.field(default=None, kw_only=True)
    memory: float = struct.field(default=0.9, kw_only=True)
    patience: int = struct.field(default=12, kw_only=True)

    def serving(self, target: Model, drafter: Drafter) -> Self:
        real("memory", self.memory, maximum=1)
        integer("patience", self.patience, minimum=1, maximum=2**31 - 1)
        row_cost = _ROW_COSTS.get(target.backend.platform, _ACCELERATOR_ROW_COST)
        costs = {"draft_cost": drafter.cost(target), "row_cost": row_cost}
        costs |= {name: own for name in costs if (own := getattr(self, name)) is not None}
        return self.replace(**{name: real(name, cost, maximum=1e6) for name, cost in costs.items()})

    def init(self, batch: int) -> Evidence:
        trials = jnp.full(batch, _FIRST_TRIALS, float)
        return Evidence(trials, _HOPE * trials, jnp.zeros(batch, jnp.int32))

    def limit(self, state: Evidence) -> Int[Array, " batch"]:
        assert self.draft_cost is not None and self.row_cost is not None
        alpha = (state.accepted + _HOPE * _LEAST_TRIALS) / (state.trials + _LEAST_TRIALS)
        best = ledger.best_k(alpha, self.draft_cost + self.row_cost, max_k=self.k)
        return jnp.maximum(best, state.idle >= self.patience)

    def observe(self, state: Evidence, feedback: Feedback) -> Evidence:
        trials = feedback.accepted + feedback.rejected  # drafts after a rejection are no trials
        return Evidence(
            self.memory * state.trials + trials,
            self.memory * state.accepted + feedback.accepted,
            jnp.where(trials > 0, 0, state.idle + 1),
        )
