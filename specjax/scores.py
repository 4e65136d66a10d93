"""What verification hands to the rest of the round."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from specjax.processing import is_distribution, temper
from specjax.settings import Settings
from specjax.state import Status
from specjax_models import Block


class Scores(struct.PyTreeNode):
    """The target's logits after each token of the block.

    Attributes:
        p: After the settings and the processors; `raw` is before them.
        fault: The `Status` of a row that reaches them: RUNNING if they left a distribution.
    """

    block: Block
    raw: Float[Array, "batch k+1 vocab"]
    p: Float[Array, "batch k+1 vocab"]
    fault: Int[Array, "batch k+1"]

    @classmethod
    def of(cls, block: Block, raw: Array, adjusted: Array, settings: Settings) -> Self:
        banned = (adjusted == -jnp.inf).all(axis=-1) & is_distribution(raw)
        fault = jnp.where(banned, Status.NO_TOKEN, Status.BAD_LOGITS)
        fault = jnp.where(is_distribution(adjusted), Status.RUNNING, fault)
        return cls(block, raw, temper(adjusted, settings), fault)
