"""This module defines the key/value cache: buffers of a fixed size, and a length for each row."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax_models.contract.cache import BaseCache, Saved
from specjax_models.contract.model import Block
from specjax_models.contract.versions import named_leaves
from specjax_models.devices.backends import Backend
from specjax_models.devices.mesh import is_per_device

_BUFFERS = ("keys", "values")


class KVCache(BaseCache):
    """A `KVCache` holds the keys and the values of all layers, in one buffer each.

    The buffers are updated in place and never sliced by layer, since a slice would be a copy.

    Attributes:
        keys: The keys of every slot.
        values: The values of every slot.
        length: Each row's number of committed slots. Later slots are provisional or stale.
        is_split: Whether the heads are split along a mesh's "model" axis.
        copies: How many times each head is repeated, side by side. It is above 1 where there are
            more shards than K/V heads.
    """

    keys: Float[Array, "batch layers kv_heads capacity dim"]
    values: Float[Array, "batch layers kv_heads capacity dim"]
    length: Int[Array, " batch"]
    is_split: bool = struct.field(pytree_node=False, default=False, kw_only=True)
    copies: int = struct.field(pytree_node=False, default=1, kw_only=True)

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: DTypeLike, shards: int = 1) -> "KVCache":
        """Returns a cache of zeros for a model whose heads are split into `shards`.

        `shape` counts all the model's K/V heads. Under `shard_map`, the result is one device's
        shard.
        """
        copies = max(1, shards // shape[2])
        heads = shape[2] * copies // (shards if is_per_device() else 1)
        keys, values = (jnp.zeros((*shape[:2], heads, *shape[3:]), dtype) for _ in range(2))
        length = jnp.zeros(shape[0], "int32")
        return KVCache(keys, values, length, is_split=shards > 1, copies=copies)

    def attend(
        self,
        backend: Backend,
        block: Block,
        layer: Int[Array, ""] | int,
        window: int | None,
        queries: Float[Array, "batch width heads dim"],
        keys: Float[Array, "batch width kv_heads dim"],
        values: Float[Array, "batch width kv_heads dim"],
    ) -> tuple[Float[Array, "batch width heads dim"], Self]:
        """Stores one layer's keys and values, and returns its attention and the new cache.

        With a `window`, a token sees only so many positions, its own included.
        """
        cache, visible, starts = self.write(layer, block, keys, values), block.visible, None
        if window is not None:  # a window counts positions, which in a tree differ from slots
            earliest = block.depth - window + 1
            visible &= block.depth[:, None, :] >= earliest[:, :, None]
            starts = cache.length[:, None] + earliest
        slots = (cache.keys, cache.values, cache.length)
        return backend.attend(queries, *slots, visible, layer, starts=starts), cache

    def write(
        self,
        layer: Int[Array, ""] | int,
        block: Block,
        keys: Float[Array, "batch width kv_heads dim"],
        values: Float[Array, "batch width kv_heads dim"],
    ) -> Self:
        """Returns the cache with one layer's keys and values for a block in its provisional slots.

        A value that is not finite is stored as zero, and its key as NaN. Attention masks a hidden
        slot's score, but multiplies its value by zero, which would leave NaN. With the NaN moved to
        the key, it reaches exactly the queries that see the slot.
        """
        keys, values = keys.astype(self.keys.dtype), values.astype(self.values.dtype)
        # 0 * values is NaN just where it must be. A literal NaN would trip `jax.debug_nans`.
        keys, values = keys + 0 * values, jnp.where(jnp.isfinite(values), values, 0)
        rows, slots = self._provisional(block.tokens.shape[1])
        at = (rows, layer, slice(None), jnp.where(block.live, slots, self.keys.shape[3]))
        return self.replace(
            keys=self.keys.at[at].set(keys, mode="drop"),
            values=self.values.at[at].set(values, mode="drop"),
        )

    def compact(self, path: Int[Array, "batch depth"]) -> Self:
        """Returns the cache with the provisional slots on `path` moved up to the committed ones."""
        rows, slots = self._provisional(path.shape[1])

        def move(buffer: Array) -> Array:
            kept = buffer[rows, :, :, self.length[:, None] + path]
            return buffer.at[rows, :, :, slots].set(kept, mode="drop")

        return self.replace(keys=move(self.keys), values=move(self.values))

    def split_axes(self) -> list[int | None]:
        """Returns the axis of the heads for the keys and the values, if the heads are split."""
        return [2 if self.is_split and name in _BUFFERS else None for name in named_leaves(self)]

    def to_saved(self, arrays: Saved) -> Saved:
        """Returns the arrays without the repeated heads."""
        return {n: x[:, :, :: self.copies] if n in _BUFFERS else x for n, x in arrays.items()}

    def from_saved(self, arrays: Saved) -> Saved:
        """Returns the arrays with the heads repeated as this cache has them."""
        return {n: x.repeat(self.copies, 2) if n in _BUFFERS else x for n, x in arrays.items()}

    def _provisional(self, width: int) -> tuple[Int[Array, "batch 1"], Int[Array, "batch width"]]:
        """Returns the row and slot indices of the first `width` provisional slots of each row."""
        rows = jnp.arange(len(self.length))[:, None]
        return rows, self.length[:, None] + jnp.arange(width)[None, :]
