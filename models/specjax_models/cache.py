"""The key/value cache: fixed buffers, with a length for each row."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax_models.contract import Block
from specjax_models.placement import is_per_device


class KVCache(struct.PyTreeNode):
    """All layers share one buffer, which is updated in place and never sliced by layer.

    If it `is_split`, its heads lie along a mesh's model axis.
    """

    keys: Float[Array, "batch layers kv_heads capacity dim"]
    values: Float[Array, "batch layers kv_heads capacity dim"]
    length: Int[Array, " batch"]
    is_split: bool = struct.field(pytree_node=False, default=False, kw_only=True)

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: DTypeLike, shards: int = 1) -> "KVCache":
        """`shape` has the heads of one of the `shards`."""
        if not is_per_device():
            shape = (*shape[:2], shards * shape[2], *shape[3:])
        keys, values = (jnp.zeros(shape, dtype) for _ in range(2))
        return KVCache(
            keys=keys, values=values, length=jnp.zeros(shape[0], "int32"), is_split=shards > 1
        )

    def write(
        self,
        layer: Int[Array, ""] | int,
        block: Block,
        keys: Float[Array, "batch width kv_heads dim"],
        values: Float[Array, "batch width kv_heads dim"],
    ) -> Self:
        """Stores one layer's keys and values for a block, past the committed length."""
        rows, slots = self._provisional(block.tokens.shape[1])
        at = (rows, layer, slice(None), jnp.where(block.live, slots, self.keys.shape[3]))
        return self.replace(
            keys=self.keys.at[at].set(keys.astype(self.keys.dtype), mode="drop"),
            values=self.values.at[at].set(values.astype(self.values.dtype), mode="drop"),
        )

    def compact(self, path: Int[Array, "batch depth"]) -> Self:
        """Moves the provisional slots on `path` to the front of the provisional part."""
        rows, slots = self._provisional(path.shape[1])

        def move(buffer: Array) -> Array:
            kept = buffer[rows, :, :, self.length[:, None] + path]
            return buffer.at[rows, :, :, slots].set(kept, mode="drop")

        return self.replace(keys=move(self.keys), values=move(self.values))

    def _provisional(self, width: int) -> tuple[Int[Array, "batch 1"], Int[Array, "batch width"]]:
        rows = jnp.arange(len(self.length))[:, None]
        return rows, self.length[:, None] + jnp.arange(width)[None, :]
