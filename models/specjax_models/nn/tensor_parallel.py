"""This module splits matrices over a mesh's "model" axis, as Megatron-LM does.

A matrix that reads the residual stream is split by its outputs, and one that writes to it by its
inputs (Shoeybi et al., 2019). So a layer costs two sums across devices, and no other communication.
"""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax_models.devices.mesh import MODEL, Placement

_ShardRows = Float[Array, "rows ..."]

_RECURRENT = ("delta_in", "delta_out")  # split by key heads, the last by its inputs
_ATTENTION = ("qkv", "qk", "q", "kv", "out", "relative")
_BY_OUTPUTS = {"qkv", "qk", "q", "kv", "up", "gated_up", "embedding", "head"}
_BY_OUTPUTS |= {"experts_up", "shared_up"}
_BY_INPUTS = {"out", "down", "relative"}  # T5's position biases have one column per head
_BY_INPUTS |= {"experts_down", "shared_down"}


class HeadCounts(Protocol):
    """`HeadCounts` is what splitting attention needs to know of an `Architecture`."""

    @property
    def heads(self) -> int:
        """Returns the number of query heads."""

    @property
    def kv_heads(self) -> int:
        """Returns the number of K/V heads."""

    @property
    def mixers(self) -> Sequence[Any] | None:
        """Returns the layers' own mixers. A recurrent one has `key_heads`."""


def fitted(placement: Placement, a: HeadCounts, name: str) -> Placement:
    """Returns the placement with attention split by heads, if this architecture allows that.

    The number of shards must divide the query heads, and either divide the K/V heads or be a
    multiple of them. It must divide the key heads of any recurrent layers, which are split too.
    Otherwise all of them stay whole, with a warning that gives the model's `name`.
    """
    shards = placement.shards
    kv_heads = sorted({getattr(mixer, "kv_heads", a.kv_heads) for mixer in a.mixers or [None]})
    fits = a.heads % shards == 0 and all(max(n, shards) % min(n, shards) == 0 for n in kv_heads)
    counts = f"{a.heads} heads and {' or '.join(map(str, kv_heads))} K/V heads"
    for heads in (getattr(mixer, "key_heads", shards) for mixer in a.mixers or ()):
        if heads % shards:
            fits, counts = False, f"{heads} recurrent key heads"
    if not fits:
        warnings.warn(
            f"a model axis of {shards} does not divide the {counts} of {name!r}, so every device "
            "holds its attention and its cache whole",
            stacklevel=6,
        )
    return dataclasses.replace(placement, splits_heads=fits and shards > 1)


@dataclasses.dataclass(frozen=True)
class Cut:
    """A `Cut` says how one matrix of [outputs, inputs] is split into shards.

    Each row shard takes a share of every part. Where a part has fewer units than there are shards,
    as with few K/V heads, neighbouring shards each get a copy of the same unit.

    Attributes:
        inputs: The number of columns.
        parts: The number of rows in each fused part, such as the queries, keys and values.
        unit: The number of rows that must stay together, such as one head's.
        row_shards: The number of shards into which the rows are split.
        column_shards: The number of shards into which the columns are split.
        leading: The number of axes before the rows: the layers', and then any experts'.
    """

    inputs: int
    parts: tuple[int, ...]
    unit: int = 1
    row_shards: int = 1
    column_shards: int = 1
    leading: int = 1

    @classmethod
    def of(
        cls, role: str, inputs: int, parts: tuple[int, ...], placement: Placement, head_dim: int
    ) -> "Cut":
        """Returns the split of a role's matrix, which stays whole if it cannot be divided."""
        role, shards = role.replace(".positions", ".relative").rpartition(".")[2], placement.shards
        if role in _RECURRENT:
            shards = shards if placement.splits_heads else 1
            return cls(inputs, parts, 1, *((1, shards) if role == "delta_out" else (shards, 1)))
        is_attention = role in _ATTENTION
        size = inputs if role in _BY_INPUTS else parts[0]
        if not (placement.splits_heads if is_attention else size % shards == 0):
            return cls(inputs, parts)
        if role in _BY_INPUTS:
            return cls(inputs, parts, column_shards=shards)
        unit = head_dim if is_attention else 1
        return cls(inputs, parts, unit, shards if role in _BY_OUTPUTS else 1)

    @property
    def shares(self) -> tuple[int, ...]:
        """Returns, for each part, how many of its rows one shard holds."""
        return tuple(max(self.unit, part // self.row_shards) for part in self.parts)

    @property
    def copies(self) -> tuple[int, ...]:
        """Returns, for each part, how many neighbouring shards hold the same rows of it."""
        pairs = zip(self.shares, self.parts, strict=True)
        return tuple(share * self.row_shards // part for share, part in pairs)

    def per_expert(self) -> "Cut":
        """Returns the same split, for a stack that has such a matrix for each expert."""
        return dataclasses.replace(self, leading=2)

    def axes(self, ndim: int) -> tuple[str | None, ...]:
        """Returns the mesh axis that splits each axis, or None, of stacked matrices or vectors."""
        return tuple(MODEL if shards > 1 else None for shards in self._counts[:ndim])

    @property
    def _counts(self) -> tuple[int, ...]:
        return *(1,) * self.leading, self.row_shards, self.column_shards

    def rows(self, shard: int) -> list[slice]:
        """Returns the rows of the whole matrix that a shard holds, as one slice for each part."""
        spans, starts = [], itertools.accumulate(self.parts, initial=0)
        for start, part, share in zip(starts, self.parts, self.shares, strict=False):
            first = start + shard % self.row_shards * part // self.row_shards // share * share
            spans.append(slice(first, first + share))
        return spans

    def columns(self, shard: int) -> slice:
        """Returns the columns of the whole matrix that a shard holds."""
        share = self.inputs // self.column_shards
        first = shard % self.column_shards * share
        return slice(first, first + share)

    def assemble(self, placement: Placement, build: Callable[[int], Sequence[Any]]) -> list[Any]:
        """Returns arrays that are sharded over the mesh, and builds them one shard at a time.

        `build(shard)` returns that shard of each array, as [*leading, rows, columns] or
        [*leading, rows], or None for an absent array. An array may be `Unstacked`. Only the shards
        of this process's devices are built.
        """
        by_shard: dict[int, list[jax.Device]] = {}
        shards = self.row_shards * self.column_shards
        layout = placement.sharding(MODEL if shards > 1 else None)
        for device, (span,) in layout.addressable_devices_indices_map((shards,)).items():  # type: ignore[misc]
            by_shard.setdefault(span.start or 0, []).append(device)
        sent = []
        for shard, devices in by_shard.items():
            stacks = build(shard)
            sent += jax.block_until_ready([jax.device_put(stacks, device) for device in devices])

        def whole(*pieces: jax.Array) -> jax.Array:
            sizes = zip(pieces[0].shape, self._counts, strict=False)
            shape = tuple(size * shards for size, shards in sizes)
            sharding = placement.sharding(*self.axes(len(shape)))
            return jax.make_array_from_single_device_arrays(shape, sharding, list(pieces))

        return jax.tree.map(whole, *sent)


def tied(rows: _ShardRows, cut: Cut) -> _ShardRows:
    """Returns a shard's rows unchanged, but ties the gradients of rows that several shards hold.

    It is called under `shard_map`. The gradient of a copied row, as of a repeated K/V head, is
    summed over its copies. Each copy then gets the gradient that the row has on one device, and an
    update keeps the copies equal.
    """
    return rows if max(cut.copies) == 1 else _tied(rows, cut)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _tied(rows: _ShardRows, cut: Cut) -> _ShardRows:
    return rows


@_tied.defjvp
def _tied_jvp(
    cut: Cut, primals: tuple[_ShardRows], tangents: tuple[_ShardRows]
) -> tuple[_ShardRows, _ShardRows]:
    # This is the identity with a custom transpose. `custom_vjp` would forbid forward mode.
    tangent = jax.lax.custom_linear_solve(
        lambda x: x,
        tangents[0],
        solve=lambda _, x: x,
        transpose_solve=lambda _, gradient: _sum_over_copies(gradient, cut),
    )
    return _tied(primals[0], cut), tangent


def _sum_over_copies(rows: _ShardRows, cut: Cut) -> _ShardRows:
    """Returns each of a shard's rows summed over all shards that hold a copy of it."""

    def summed(part: _ShardRows, copies: int) -> _ShardRows:
        groups = np.arange(cut.row_shards).reshape(-1, copies).tolist()
        return part if copies == 1 else jax.lax.psum(part, MODEL, axis_index_groups=groups)

    parts = jnp.split(rows, list(itertools.accumulate(cut.shares[:-1])))
    return jnp.concatenate(list(map(summed, parts, cut.copies)))
