"""This module fills a stack of matrices in place, converting a few rows at a time."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int8

from specjax_models.devices.native import ops
from specjax_models.devices.native.build import Variant
from specjax_models.nn.tensor_parallel import Cut

_PIECE_ROWS = 256  # rows converted at once: whole native panels, and few enough for the CPU's cache
_ALIGNMENT = 64  # XLA uses a host buffer without copying it if it is aligned to so many bytes


class MatrixStack:
    """A `MatrixStack` collects one shard of several matrices in an array that JAX need not copy.

    Args:
        counts: The leading axes, such as the layers and the experts.
        cut: How each matrix is split.
        shard: The shard to keep.
        dtype: The type to convert to. Int8 means to quantize.
        variant: The native kernels to pack for, if any.

    Attributes:
        weights: The stack, which holds nothing until `fill` is called.
        scales: The scale of each row, or None unless the stack is quantized.
    """

    def __init__(
        self,
        counts: tuple[int, ...],
        cut: Cut,
        shard: int,
        dtype: np.dtype,
        variant: Variant | None,
    ) -> None:
        self._spans, self._columns, self._rows = (
            cut.rows(shard),
            cut.columns(shard),
            sum(cut.shares),
        )
        self._dtype, self._variant, self._unit = dtype, variant, variant.panel if variant else 1
        unit = self._convert(np.zeros((1, cut.inputs)))
        shape = (*counts, math.ceil(self._rows / self._unit), *unit.shape[1:])
        self.weights = _aligned(shape, unit.dtype)
        self.scales = np.ones((*counts, self._rows), np.float32) if dtype == np.int8 else None

    def fill(self, index: tuple[int, ...], parts: Sequence[np.ndarray]) -> None:
        """Puts in the matrix whose rows are those of `parts`. Several threads may call this."""
        own = [_rows(parts, span.start, span.stop) for span in self._spans]
        for first in range(0, self._rows, _PIECE_ROWS):
            piece = _rows(own, first, first + _PIECE_ROWS)
            if self.scales is not None:
                piece, self.scales[index][first : first + _PIECE_ROWS] = quantize_rows(piece)
            piece = self._convert(piece)
            self.weights[index][first // self._unit :][: len(piece)] = piece

    def _convert(self, piece: np.ndarray) -> np.ndarray:
        piece = piece[:, self._columns].astype(self._dtype, copy=False)
        return ops.pack(piece, self._variant) if self._variant else piece


def quantize_rows(
    matrix: Float[np.ndarray, "rows inputs"],
) -> tuple[Int8[np.ndarray, "rows inputs"], Float[np.ndarray, " rows"]]:
    """Quantizes a matrix to symmetric int8, and returns it with one scale for each row."""
    matrix = matrix.astype(np.float32)
    peak = np.abs(matrix).max(axis=1)
    scale = np.where(peak == 0, np.float32(1), peak / 127)
    return np.rint(matrix / scale[:, None]).astype(np.int8), scale


def _rows(matrices: Sequence[np.ndarray], first: int, end: int) -> np.ndarray:
    """Returns `np.concatenate(matrices)[first:end]` without concatenating the other rows."""
    starts = itertools.accumulate(map(len, matrices), initial=0)
    pairs = zip(matrices, starts, strict=False)
    cuts = [m[max(0, first - start) : max(0, end - start)] for m, start in pairs]
    cuts = list(filter(len, cuts))
    return np.concatenate(cuts) if len(cuts) > 1 else cuts[0]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an uninitialised array whose address is a multiple of `_ALIGNMENT`."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
