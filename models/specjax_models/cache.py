"""The key/value cache: fixed buffers, with a length for each row."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax_models.contract import Block


class KVCache(struct.PyTreeNode):
    """All layers share one buffer, which is updated in place and never sliced by layer."""

    keys: Float[Array, "batch layers kv_heads capacity dim"]
    values: Float[Array, "batch layers kv_heads capacity dim"]
    length: Int[Array, " batch"]

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: DTypeLike) -> "KVCache":
        return KVCache(
            jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(shape[0], "int32")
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
