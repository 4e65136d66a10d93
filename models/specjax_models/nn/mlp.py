"""This module defines `MLP`, the dense feed-forward."""

import dataclasses

from specjax_models.nn.kinds import Features, Live, Matrix, Parts, Shape
from specjax_models.nn.layers import activate


@dataclasses.dataclass(frozen=True)
class MLP:
    """An `MLP` is a `FeedForward` of two matrices. If it is `gated`, the first has two parts."""

    hidden: int
    activation: str
    gated: bool
    bias: bool = False

    def parts(self, width: int) -> dict[str, Shape]:
        """Returns the shapes of "up" and "down"."""
        return {
            "up": Matrix(width, (self.hidden,) * (2 if self.gated else 1), self.bias),
            "down": Matrix(self.hidden, (width,), self.bias),
        }

    def __call__(self, parts: Parts, x: Features, live: Live) -> Features:
        """Returns the MLP's output."""
        up = parts["up"]
        return parts["down"](activate(up.module, self.activation, up(x, live), live), live)
