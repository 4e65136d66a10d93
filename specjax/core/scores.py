"""What verification hands to the rest of the round."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from specjax.core.state import Status
from specjax.sampling.settings import Settings
from specjax.sampling.temperature import is_distribution, soften, temper
from specjax_models import Block
from specjax_models.contract.model import States


class Scores(struct.PyTreeNode):
    """The target's logits after each token of the block.

    Attributes:
        p: What tokens are drawn from. Row 0 follows the frontier, and row i + 1 draft i.
        adjusted: After the penalties and the processors, and before the temperature.
        raw: The model's own.
        hidden: The states of the layers that the drafter reads.
        fault: The `Status` of a row that reaches them: RUNNING if they left a distribution.
    """

    block: Block
    raw: Float[Array, "batch k+1 vocab"]
    adjusted: Float[Array, "batch k+1 vocab"]
    temperature: Float[Array, " batch"]
    p: Float[Array, "batch k+1 vocab"]
    fault: Int[Array, "batch k+1"]
    hidden: States

    @classmethod
    def of(
        cls, block: Block, raw: Array, adjusted: Array, settings: Settings, hidden: States
    ) -> Self:
        banned = (adjusted == -jnp.inf).all(axis=-1) & is_distribution(raw)
        fault = jnp.where(banned, Status.NO_TOKEN, Status.BAD_LOGITS)
        fault = jnp.where(is_distribution(adjusted), Status.RUNNING, fault)
        p = temper(adjusted, settings)
        return cls(block, raw, adjusted, settings.temperature, p, fault, hidden)

    @property
    def soft(self) -> Float[Array, "batch k+1 vocab"]:
        """Log-probabilities without top-k, top-p or min-p, and at temperature 1 if greedy."""
        return soften(self.adjusted, self.temperature)
