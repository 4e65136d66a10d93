"""A cache of the user's own design: specjax keeps its length, and says where each token goes."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, Shaped

from specjax_models.contract.model import Block
from specjax_models.contract.versions import named_leaves
from specjax_models.functions.explicit_axes import keeping_sharding


class Slots(struct.PyTreeNode):
    """Where a block of tokens sits in the text and in the cache.

    Attributes:
        positions: Each token's position in its text. Siblings in a tree share one.
        mask: The slots that each token attends to, once the block is written. No row is empty.
        index: The slot that each token takes. That of padding is past the end.
    """

    positions: Int[Array, "batch width"]
    mask: Bool[Array, "batch width capacity"]
    index: Int[Array, "batch width"]

    @classmethod
    def of(cls, block: Block, length: Int[Array, " batch"], capacity: int, context: int) -> Self:
        width = block.tokens.shape[1]
        offset = jnp.arange(capacity)[None, None, :] - length[:, None, None]
        in_block = jnp.take_along_axis(block.visible, offset.clip(0, width - 1), axis=2)
        mask = (offset < 0) | (in_block & (offset < width))
        return cls(
            positions=jnp.clip(length[:, None] + block.depth, 0, context - 1),
            mask=mask.at[:, :, 0].set(mask[:, :, 0] | ~block.live),
            index=jnp.where(block.live, length[:, None] + jnp.arange(width)[None, :], capacity),
        )

    def write(
        self, buffer: Shaped[Array, "batch ..."], new: Shaped[Array, "batch ..."], axis: int = 1
    ) -> Shaped[Array, "batch ..."]:
        """`buffer` with the block's entries in their slots, which run along `axis`."""
        axis, (_, width, capacity) = axis % buffer.ndim, self.mask.shape
        expected = (*buffer.shape[:axis], width, *buffer.shape[axis + 1 :])
        if axis == 0 or buffer.shape[axis] != capacity or new.shape != expected:
            raise ValueError(
                f"slots.write got a buffer of shape {buffer.shape} and entries of shape "
                f"{new.shape}: axis {axis} should hold the {capacity} slots of the one and the "
                f"{width} tokens of the other, and the other axes should agree"
            )
        return _put(buffer, self.index, new.astype(buffer.dtype), axis=axis)


class SlotCache(struct.PyTreeNode):
    """The user's `buffers`, with the axis along which each one's slots run."""

    buffers: Any
    length: Int[Array, " batch"]
    axes: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        return jax.tree.leaves(self.buffers)[0].shape[self.axes[0]]

    def compact(self, path: Int[Array, "batch depth"]) -> Self:
        """Moves the provisional slots on `path` to the front of the provisional part."""
        first = self.length[:, None]
        source, front = first + path, first + jnp.arange(path.shape[1])[None, :]
        leaves, structure = jax.tree.flatten(self.buffers)
        moved = [_move(x, source, front, axis=a) for x, a in zip(leaves, self.axes, strict=True)]
        return self.replace(buffers=jax.tree.unflatten(structure, moved))

    def cleared(self, rows: Bool[Array, " batch"], keep: Bool[Array, "batch width"]) -> Self:
        """Returns the cache with the uncommitted slots of `rows` zeroed, except those to `keep`."""
        offset, width = jnp.arange(self.capacity)[None, :] - self.length[:, None], keep.shape[1]
        kept = jnp.take_along_axis(keep, offset.clip(0, width - 1), axis=1) & (offset < width)
        unwanted = rows[:, None] & (offset >= 0) & ~kept
        leaves, structure = jax.tree.flatten(self.buffers)
        zeroed = [_zero(x, unwanted, axis=a) for x, a in zip(leaves, self.axes, strict=True)]
        return self.replace(buffers=jax.tree.unflatten(structure, zeroed))


def slot_axes(cache: Callable[[int, int], Any]) -> tuple[int, ...]:
    """For each leaf of `cache(batch, capacity)`, the axis that follows the capacity."""
    small, large = (
        named_leaves(jax.eval_shape(functools.partial(cache, *size))) for size in ((2, 8), (4, 16))
    )
    if not small or small.keys() != large.keys():
        raise ValueError("cache(batch, capacity) must give arrays, and the same ones at any size")
    axes = []
    for name, leaf in small.items():
        sizes = list(zip(leaf.shape, large[name].shape, strict=False))
        if sizes[:1] != [(2, 4)] or [(a, b) for a, b in sizes[1:] if a != b] != [(8, 16)]:
            raise ValueError(
                f"the cache's {name or 'array'} has shape {leaf.shape} for 2 rows of 8 slots, and "
                f"{large[name].shape} for 4 rows of 16: each leaf needs the row as its first axis, "
                "and exactly one other axis as long as the capacity"
            )
        axes.append(sizes.index((8, 16)))
    return tuple(axes)


def _at(index: Int[Array, "batch n"], axis: int) -> tuple[Any, ...]:
    """Picks [batch, n, ...] from a buffer."""
    return jnp.arange(len(index))[:, None], *[slice(None)] * (axis - 1), index


@keeping_sharding
def _put(buffer: Array, index: Int[Array, "batch n"], new: Array, *, axis: int) -> Array:
    return buffer.at[_at(index, axis)].set(jnp.moveaxis(new, axis, 1), mode="drop")


@keeping_sharding
def _move(buffer: Array, source: Array, destination: Array, *, axis: int) -> Array:
    return buffer.at[_at(destination, axis)].set(buffer[_at(source, axis)], mode="drop")


@keeping_sharding
def _zero(buffer: Array, slots: Bool[Array, "batch capacity"], *, axis: int) -> Array:
    others = [i for i in range(1, buffer.ndim) if i != axis]
    return jnp.where(jnp.expand_dims(slots, others), jnp.zeros((), buffer.dtype), buffer)
