"""What verification hands to the rest of the round."""

from flax import struct
from jaxtyping import Array, Bool, Float

from specjax_models import Block


class Scores(struct.PyTreeNode):
    """The target's logits after each token of the block.

    Attributes:
        p: After the settings and the processors; `raw` is before them.
        sound: Whether they left a distribution.
    """

    block: Block
    raw: Float[Array, "batch k+1 vocab"]
    p: Float[Array, "batch k+1 vocab"]
    sound: Bool[Array, "batch k+1"]
