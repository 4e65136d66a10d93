"""This module widens block FP8 and MXFP4 weights, one tensor at a time.

`Widened` shows the names and the shapes of an unquantized checkpoint, so that the rest of the
loader need not know of either format. A tensor without scales is passed on as it is, whatever
`modules_to_not_convert` lists. Activations are never quantized.
"""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from specjax_models.checkpoints.tensor_reader import FLOATS, Entry, NamedTensors, Tensors, mapped
from specjax_models.families.base import Config
from specjax_models.files import CheckpointError

_FIELD = "quantization_config"
_BYTES = np.arange(256, dtype=np.uint8)
# What each byte stands for. Looking that up is faster than converting from the narrow type.
_FP8 = {
    "F8_E4M3": _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    "F8_E5M2": _BYTES.view(ml_dtypes.float8_e5m2).astype(np.float32),
}
_FP4_PAIRS = np.stack([_BYTES & 15, _BYTES >> 4], 1).view(ml_dtypes.float4_e2m1fn).astype("f4")
# A UE8M0 scale is a power of two, which files hold under its own type or as a plain byte.
_SCALES = FLOATS | dict.fromkeys(["F8_E8M0", "U8"], ml_dtypes.float8_e8m0fnu)
_ROWS = 128  # widened at once, so that their float32 values stay in the CPU's cache


class Format(abc.ABC):
    """A `Format` says how a quantized tensor is stored: as narrow codes, and their scales."""

    @abc.abstractmethod
    def pairs(self, tensors: Tensors) -> dict[str, tuple[str, str]]:
        """Returns the names of each quantized tensor's codes and scales, by its own name."""

    @abc.abstractmethod
    def shape(self, name: str, codes: Entry, scales: Entry) -> tuple[int, ...]:
        """Returns the widened shape, or raises `CheckpointError` if the two do not fit."""

    @abc.abstractmethod
    def widen(self, codes: Entry, scales: Entry, dtype: np.dtype) -> np.ndarray:
        """Returns the codes times their scales, computed in float32 and rounded to `dtype`."""


@dataclasses.dataclass(frozen=True)
class BlockFP8(Format):
    """`BlockFP8` has a byte for each weight, and a scale for each `block` of rows and columns.

    The last block on either axis may be smaller. Fused experts are a stack of such matrices. A
    matrix may also have one scale for all its weights.
    """

    block: tuple[int, int]

    def pairs(self, tensors: Tensors) -> dict[str, tuple[str, str]]:
        return {n: (n, f"{n}_scale_inv") for n in tensors if f"{n}_scale_inv" in tensors}

    def shape(self, name: str, codes: Entry, scales: Entry) -> tuple[int, ...]:
        if codes.kind not in _FP8 or len(codes.shape) < 2:
            raise CheckpointError(
                f"tensor {name} has FP8 scales, but is {codes.kind} of shape {codes.shape}"
            )
        *stack, rows, columns = codes.shape
        grid = (*stack, math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1]))
        if scales.shape not in (grid, (*stack, 1, 1), tuple(stack), (*stack, 1)):
            raise CheckpointError(
                f"the scales of tensor {name} have shape {scales.shape}, but weight_block_size = "
                f"{list(self.block)} implies {grid}"
            )
        return codes.shape

    def widen(self, codes: Entry, scales: Entry, dtype: np.dtype) -> np.ndarray:
        *stack, rows, columns = codes.shape
        narrow, wide = mapped(codes, np.uint8), np.empty(codes.shape, dtype)
        grid = _scales(scales)
        is_whole = grid.size == math.prod(stack)
        height, width = (rows, columns) if is_whole else self.block
        grid = grid.reshape(*stack, math.ceil(rows / height), math.ceil(columns / width))
        for matrix in np.ndindex(*stack):
            for block, top in enumerate(range(0, rows, height)):
                factors = grid[matrix][block].repeat(width)[:columns]
                for first in range(top, top + height, _ROWS):
                    span = (*matrix, slice(first, min(first + _ROWS, top + height)))
                    wide[span] = _FP8[codes.kind].take(narrow[span]) * factors
        return wide


class MXFP4(Format):
    """`MXFP4` has two 4-bit codes in a byte, the low one first, and a scale for each 32 codes.

    `*_blocks` is [experts, outputs, inputs / 32, 16], and gives [experts, inputs, outputs].
    """

    def pairs(self, tensors: Tensors) -> dict[str, tuple[str, str]]:
        names = [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]
        return {name: (f"{name}_blocks", f"{name}_scales") for name in names}

    def shape(self, name: str, codes: Entry, scales: Entry) -> tuple[int, ...]:
        if codes.kind != "U8" or len(scales.shape) != 3 or codes.shape != (*scales.shape, 16):
            raise CheckpointError(
                f"tensor {name} is not MXFP4: its blocks are {codes.kind} of shape {codes.shape}, "
                f"and its scales have shape {scales.shape}"
            )
        experts, outputs, groups = scales.shape
        return experts, 32 * groups, outputs

    def widen(self, codes: Entry, scales: Entry, dtype: np.dtype) -> np.ndarray:
        experts, outputs, groups = scales.shape
        narrow, factors = mapped(codes, np.uint8), _scales(scales)[..., None, None]
        wide = np.empty((*codes.shape, 2), dtype)
        for expert in range(experts):
            for first in range(0, outputs, _ROWS):
                span = expert, slice(first, first + _ROWS)
                wide[span] = _FP4_PAIRS.take(narrow[span], axis=0) * factors[span]
        return wide.reshape(experts, outputs, 32 * groups).swapaxes(1, 2)


def format_of(fields: Mapping[str, Any]) -> Format | None:
    """Returns the format that a config.json names, or raises `CheckpointError` for another.

    A multimodal checkpoint may name it at the top, or in its `text_config`.
    """
    outer = Config(fields)
    if not (own := outer.table(_FIELD) or Config(outer.table("text_config")).table(_FIELD)):
        return None
    if (method := own.get("quant_method")) == "mxfp4":
        return MXFP4()
    if method != "fp8":
        raise CheckpointError(
            f"config.json has a {_FIELD} with quant_method = {method!r:.60}; specjax supports "
            "'fp8' or 'mxfp4'"
        )
    Config(own).choice("expert_dtype", "fp8", ["fp8"])
    match block := own.get("weight_block_size") or [128, 128]:
        case [int(height), int(width)] if min(height, width) > 0:
            return BlockFP8((height, width))
    raise CheckpointError(
        f"config.json has weight_block_size = {block!r:.60}; specjax supports two positive integers"
    )


def unquantized(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config.json as it would be for the widened weights."""
    own = {key: value for key, value in fields.items() if key != _FIELD or not value}
    if text := Config(fields).table("text_config"):
        own["text_config"] = unquantized(text)
    return own


class Widened(NamedTensors):
    """`Widened` shows stored tensors with the quantized ones widened to `dtype`."""

    def __init__(self, stored: Tensors, form: Format, dtype: np.dtype) -> None:
        self._stored, self._format, self._dtype = stored, form, dtype
        self._pairs = form.pairs(stored)
        parts = {part for pair in self._pairs.values() for part in pair}
        plain = [n for n in stored if n not in parts and not n.endswith("activation_scale")]
        if twice := sorted(self._pairs.keys() & plain):
            raise CheckpointError(f"tensor {twice[0]} is stored both quantized and not")
        names = {name: stored.stored_name(name) for name in plain}
        names |= {name: stored.stored_name(codes) for name, (codes, _) in self._pairs.items()}
        narrow = sum(math.prod(stored.entry(codes).shape) for codes, _ in self._pairs.values())
        per_byte = dtype.itemsize * (2 if isinstance(form, MXFP4) else 1)
        super().__init__(names, stored.total_bytes + narrow * (per_byte - 1))

    def describe(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        if name in self._pairs:
            codes, scales = self._entries(name)
            if scales.kind not in _SCALES:
                raise CheckpointError(f"the scales of tensor {name} are stored as {scales.kind}")
            return self._format.shape(name, codes, scales), self._dtype
        if self._stored.entry(name).kind in _FP8:
            raise CheckpointError(f"tensor {name} is FP8, and there is no {name}_scale_inv")
        return self._stored.describe(name)

    def view(self, name: str) -> np.ndarray:
        dtype = self.describe(name)[1]
        if name not in self._pairs:
            return self._stored.view(name)
        return self._format.widen(*self._entries(name), dtype)

    def _entries(self, name: str) -> tuple[Entry, Entry]:
        codes, scales = map(self._stored.entry, self._pairs[name])
        return codes, scales


def _scales(entry: Entry) -> np.ndarray:
    return mapped(entry, _SCALES[entry.kind]).astype(np.float32)
