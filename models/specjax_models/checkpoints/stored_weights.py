"""This module turns a checkpoint's tensors into the model's modules, such as `Linear`.

The tensors of all layers are stacked into one array, and converted, quantized and packed a few rows
at a time. Each stack is filled in place and handed to JAX without a copy, so that loading needs
little more memory than the model that it returns. On a mesh, the host holds one shard of one stack
at a time. For an accelerator, a stack is split by layer before it leaves the host.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int8

from specjax_models.checkpoints.random_tensors import RandomTensors
from specjax_models.contract.digests import array_digest, to_device
from specjax_models.contract.stacks import unstack
from specjax_models.devices.backends import Backend
from specjax_models.devices.native import ops
from specjax_models.families.base import Family
from specjax_models.nn.architecture import Architecture
from specjax_models.nn.layers import Linear, Norm, PlainArray
from specjax_models.nn.tensor_parallel import Cut

_PIECE_ROWS = 256  # rows converted at once: whole native panels, and few enough for the CPU's cache
_READERS = 2  # threads, each of which reads one layer at a time
_ALIGNMENT = 64  # XLA uses a host buffer without copying it if it is aligned to so many bytes


class Source(Protocol):
    """A `Source` supplies tensors by name. `Tensors` and `RandomTensors` are the two kinds."""

    def __contains__(self, name: str) -> bool: ...

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Marks a tensor as used, and raises `CheckpointError` unless it has this shape."""

    def describe(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """Returns a tensor's shape and dtype without reading its values."""

    def view(self, name: str) -> np.ndarray:
        """Returns a tensor's values, which the caller must copy if it keeps them."""


@dataclasses.dataclass(frozen=True)
class StoredWeights:
    """`StoredWeights` implements `layers.Weights` by reading a checkpoint's tensors.

    A `dtype` of None keeps bfloat16 weights as they are, and makes all others float32. `on_read` is
    called with the number of bytes whenever tensors have been read. `layers` are those whose
    weights it gives, by default all.
    """

    tensors: Source
    family: Family
    architecture: Architecture
    backend: Backend
    dtype: str | None
    quantize: bool
    on_read: Callable[[int], None]
    digests: dict[str, str] = dataclasses.field(
        default_factory=dict
    )  # by tensor, filled as it reads
    layers: tuple[int, ...] | None = None

    @property
    def matrix_dtype(self) -> str:
        """Returns the name of the dtype in which the model holds its matrices."""
        layers = self._modules("cross.kv" if self.architecture.encoder else "qkv")
        names = [f"{modules[0]}.weight" for modules in layers]
        first = next((name for name in names if name in self.tensors), names[0])
        return "int8" if self.quantize else self._float_dtype(first).name

    def only(self, layers: Sequence[int]) -> Self:
        """Returns the weights of these layers alone."""
        return dataclasses.replace(self, layers=tuple(layers))

    def linear(self, role: str, inputs: int, *outputs: int, bias: bool = False) -> Linear:
        """Reads the matrices of a role for all layers, and returns them as one `Linear`."""
        layers, placement = self._modules(role), self.backend.placement
        sizes = outputs if len(layers[0]) > 1 else (sum(outputs),)
        shapes = [(inputs, n) if self._is_transposed(role) else (n, inputs) for n in sizes]
        for modules in layers:  # before anything of a size that config.json claims is allocated
            self._check(modules, "weight", shapes)
        biases = self._vectors(role, "bias", sizes) if bias else None
        cut = Cut.of(role, inputs, outputs, placement, self.architecture.head_dim_of(self.layers))

        def build(shard: int) -> list[Any]:
            rows = cut.rows(shard)
            own = None if biases is None else np.concatenate([biases[:, r] for r in rows], axis=1)
            return self._laid_out([*self._stack(role, rows, cut.columns(shard)), own])

        arrays: list[Any]
        if placement.mesh is None:
            arrays = [None if stack is None else to_device(stack) for stack in build(0)]
        else:
            arrays = cut.assemble(placement, build)
        return Linear(*arrays, role=role, cut=cut, backend=self.backend, layers=self.layers)

    def norm(self, role: str, width: int) -> Norm:
        """Reads the norms of a role for all layers, and returns them as one `Norm`."""
        a, placement = self.architecture, self.backend.placement
        bias = self._vectors(role, "bias", [width]) if a.layer_norm else None
        scale = self._vectors(role, "weight", [width], a.norm_offset)
        put = placement.put if placement.mesh else jax.device_put
        arrays = put(self._laid_out([scale, bias]))
        return Norm(
            *arrays, role=role, epsilon=a.norm_epsilon, backend=self.backend, layers=self.layers
        )

    def array(self, role: str, shape: tuple[int, ...], fill: float | None = None) -> PlainArray:
        """Reads the tensor of a role for all layers, and returns them as one `PlainArray`."""
        names, placement = [name for (name,) in self._modules(role)], self.backend.placement
        for name in names:
            if isinstance(self.tensors, RandomTensors):
                self.tensors.invent(name, shape, fill)
            else:
                self.tensors.require(name, shape)
        stack = np.stack([self._view(name) for name in names])
        stack = stack.astype(self.dtype or stack.dtype).astype(np.float32)
        put = placement.put if placement.mesh else jax.device_put
        arrays = put(self._laid_out([stack]))
        return PlainArray(*arrays, role=role, backend=self.backend, layers=self.layers)

    def has_own_head(self) -> bool:
        """Returns whether the output head is a matrix of its own, and not tied to the embedding.

        As in transformers, a stored head that differs from the embedding overrides the config's
        tie.
        """
        if not self.architecture.tied_head:
            return True
        head, embedding = (f"{self._modules(role)[0][0]}.weight" for role in ("head", "embedding"))
        if head == embedding or head not in self.tensors:
            return False
        return not np.array_equal(self.tensors.view(head), self.tensors.view(embedding))

    def _laid_out(self, stacks: list[Any]) -> list[Any]:
        return unstack(stacks) if self.backend.unrolls_layers else stacks

    def _stack(
        self, role: str, spans: Sequence[slice], columns: slice
    ) -> tuple[np.ndarray, Float[np.ndarray, "layers rows"] | None]:
        """Returns some rows and columns of a role's matrices, stacked by layer, and their scales.

        The stack is packed for a native back end. The scales are None unless it is quantized.
        """
        layers, variant = self._modules(role), self.backend.native
        quantize = self.quantize and not role.endswith("positions")
        dtype = np.dtype(np.int8) if quantize else self._float_dtype(f"{layers[0][0]}.weight")
        total = sum(span.stop - span.start for span in spans)

        def convert(piece: np.ndarray) -> np.ndarray:
            piece = piece[:, columns].astype(dtype, copy=False)
            return ops.pack(piece, variant) if variant else piece

        unit, unit_rows = convert(np.zeros((1, columns.stop))), variant.panel if variant else 1
        stack = _aligned((len(layers), math.ceil(total / unit_rows), *unit.shape[1:]), unit.dtype)
        scales = np.ones((len(layers), total), np.float32)

        def fill(layer: int) -> None:
            stored = self._read(layers[layer], "weight")
            stored = [m.T for m in stored] if self._is_transposed(role) else stored
            matrices = [_rows(stored, span.start, span.stop) for span in spans]
            for first in range(0, total, _PIECE_ROWS):
                piece = _rows(matrices, first, first + _PIECE_ROWS)
                if quantize:
                    piece, scales[layer, first : first + _PIECE_ROWS] = quantize_rows(piece)
                piece = convert(piece)
                stack[layer, first // unit_rows :][: len(piece)] = piece

        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(fill, range(len(layers))))
        return stack, scales if quantize else None

    def _modules(self, role: str) -> list[Sequence[str]]:
        """Returns, for each layer, the names of the checkpoint's modules that make up a role."""
        a, names = self.architecture, self.family.modules[role]
        if self._is_layered(role):
            layers = a.encoder.layers if a.encoder and role.startswith("encoder.") else a.layers
            return [[name.format(i) for name in names] for i in self.layers or range(layers)]
        if role == "embedding":  # a shared tensor may be saved under any of its names
            head = self.family.modules["head"] if a.tied_head else ()
            known = (*names, *self.family.embedding_copies, *head)
            return [[next((name for name in known if f"{name}.weight" in self.tensors), names[0])]]
        return [names]

    def _is_layered(self, role: str) -> bool:
        return "{}" in self.family.modules[role][0]

    def _is_transposed(self, role: str) -> bool:
        return self.family.transposed and self._is_layered(role)

    def _float_dtype(self, name: str) -> np.dtype:
        stored = self.tensors.describe(name)[1]
        return jnp.dtype(self.dtype or (stored if stored == jnp.bfloat16 else "float32"))

    def _vectors(
        self, role: str, kind: str, sizes: Sequence[int], offset: float = 0.0
    ) -> Float[np.ndarray, "layers size"]:
        """Returns a role's biases or norm scales (`kind` "bias" or "weight"), stacked by layer.

        They are rounded to `dtype` like the other weights, and then kept in float32, plus `offset`.
        """
        layers = self._modules(role)
        for modules in layers:
            self._check(modules, kind, [(size,) for size in sizes])
        stack = np.stack([np.concatenate(self._read(modules, kind)) for modules in layers])
        stack = stack.astype(self.dtype or stack.dtype).astype(np.float32)
        return stack + np.float32(offset) if offset else stack

    def _check(self, modules: Sequence[str], kind: str, shapes: Sequence[tuple[int, ...]]) -> None:
        """Raises `CheckpointError` unless each module's tensor exists and has its shape."""
        for module, shape in zip(modules, shapes, strict=True):
            self.tensors.require(f"{module}.{kind}", shape)

    def _read(self, modules: Sequence[str], kind: str) -> list[np.ndarray]:
        """Returns each module's tensor."""
        return [self._view(f"{module}.{kind}") for module in modules]

    def _view(self, name: str) -> np.ndarray:
        """Returns a tensor. The first read records its digest and reports progress."""
        values = self.tensors.view(name)
        if name not in self.digests:  # on a mesh, a tensor is read again for each shard
            self.digests[name] = array_digest(values)
            self.on_read(values.nbytes)
        return values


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
