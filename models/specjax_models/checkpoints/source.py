"""This module defines `Source`, from which a model's weights are read."""

from typing import Protocol

import numpy as np


class Source(Protocol):
    """A `Source` supplies tensors by name. `Tensors` and `RandomTensors` are the two kinds."""

    def __contains__(self, name: str) -> bool: ...

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Marks a tensor as used, and raises `CheckpointError` unless it has this shape."""

    def describe(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """Returns a tensor's shape and dtype without reading its values."""

    def view(self, name: str) -> np.ndarray:
        """Returns a tensor's values, which the caller must copy if it keeps them."""
