"""The key/value cache: fixed buffers, with a length for each row."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax_models.contract.model import Block
from specjax_models.devices.mesh import is_per_device

_Tree = TypeVar("_Tree")


class KVCache(struct.PyTreeNode):
    """All layers share one buffer, which is updated in place and never sliced by layer.

    If it `is_split`, its heads lie along a mesh's model axis. Where there are more shards than
    heads, it holds so many `copies` of each, side by side.
    """

    keys: Float[Array, "batch layers kv_heads capacity dim"]
    values: Float[Array, "batch layers kv_heads capacity dim"]
    length: Int[Array, " batch"]
    is_split: bool = struct.field(pytree_node=False, default=False, kw_only=True)
    copies: int = struct.field(pytree_node=False, default=1, kw_only=True)

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: DTypeLike, shards: int = 1) -> "KVCache":
        """`shape` has the whole model's heads. Under `shard_map`, this gives one shard's share."""
        copies = max(1, shards // shape[2])
        heads = shape[2] * copies // (shards if is_per_device() else 1)
        keys, values = (jnp.zeros((*shape[:2], heads, *shape[3:]), dtype) for _ in range(2))
        length = jnp.zeros(shape[0], "int32")
        return KVCache(keys, values, length, is_split=shards > 1, copies=copies)

    def write(
        self,
        layer: Int[Array, ""] | int,
        block: Block,
        keys: Float[Array, "batch width kv_heads dim"],
        values: Float[Array, "batch width kv_heads dim"],
    ) -> Self:
        """Stores one layer's keys and values for a block, past the committed length.

        A value that is not finite is stored as zero, and its key as NaN. Attention masks a hidden
        slot's score, but multiplies its value by zero, which leaves NaN. This way the fault reaches
        exactly the queries that see the slot.
        """
        keys, values = keys.astype(self.keys.dtype), values.astype(self.values.dtype)
        is_finite = jnp.isfinite(values)
        keys, values = jnp.where(is_finite, keys, jnp.nan), jnp.where(is_finite, values, 0)
        rows, slots = self._provisional(block.tokens.shape[1])
        at = (rows, layer, slice(None), jnp.where(block.live, slots, self.keys.shape[3]))
        return self.replace(
            keys=self.keys.at[at].set(keys, mode="drop"),
            values=self.values.at[at].set(values, mode="drop"),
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


def without_copies(tree: _Tree) -> _Tree:
    """The tree with each head of its caches once, as on one device."""
    return _map_buffers(lambda buffer, copies: buffer[:, :, ::copies], tree)


def with_copies(tree: _Tree) -> _Tree:
    """The inverse of `without_copies`."""
    return _map_buffers(lambda buffer, copies: buffer.repeat(copies, axis=2), tree)


def _map_buffers(change: Callable[[Array, int], Array], tree: _Tree) -> _Tree:
    def one(node: Any) -> Any:
        if not isinstance(node, KVCache) or node.copies == 1:
            return node
        keys, values = (change(buffer, node.copies) for buffer in (node.keys, node.values))
        return node.replace(keys=keys, values=values)

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, KVCache))
