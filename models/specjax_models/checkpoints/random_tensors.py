"""This module makes random tensors of any size quickly and in little memory."""

import math

import jax.numpy as jnp
import numpy as np

_STDDEV = 0.02  # transformers' `initializer_range`
_POOL, _ROW_STEP = 2**24, 17


class RandomTensors:
    """`RandomTensors` is a `Source` that invents each tensor that is required.

    A matrix's rows are overlapping views of one pool of normal numbers, so few numbers are drawn.
    The scales of norms are 1, and biases are 0.
    """

    def __init__(self, dtype: str, seed: int) -> None:
        self._dtype, self._rng = jnp.dtype(dtype), np.random.default_rng(seed)
        self._pool = np.zeros(0, self._dtype)
        self._tensors: dict[str, np.ndarray] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Creates the tensor `name` with this shape."""
        if len(shape) == 1 or name.endswith("bias"):
            self._tensors[name] = np.full(shape, not name.endswith("bias"), self._dtype)
            return
        needed = (math.prod(shape[:-1]) - 1) * _ROW_STEP + shape[-1]
        if len(self._pool) < 2 * needed:
            normal = self._rng.standard_normal(max(2 * needed, min(_POOL, 64 * needed)), np.float32)
            self._pool = (_STDDEV * normal).astype(self._dtype)
        span = self._pool[self._rng.integers(len(self._pool) - needed) :][:needed]
        windows = np.lib.stride_tricks.sliding_window_view(span, shape[-1])
        self._tensors[name] = windows[::_ROW_STEP].reshape(shape)

    def invent(self, name: str, shape: tuple[int, ...], fill: float | None) -> None:
        """Creates a small tensor whose values all equal `fill`, or else are normal."""
        values = _STDDEV * self._rng.standard_normal(shape) if fill is None else fill
        self._tensors[name] = np.full(shape, values).astype(self._dtype)

    def describe(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """Returns the shape and the dtype of a tensor that has been required."""
        return self._tensors[name].shape, self._dtype

    def view(self, name: str) -> np.ndarray:
        """Returns a tensor that has been required."""
        return self._tensors[name]
