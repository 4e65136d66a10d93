"""The key/value cache: fixed buffers, with a length for each row."""

from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax_models.contract import Block
from specjax_models.placement import Placement
from specjax_models.slots import SlotCache

Buffer = Float[Array, "batch layers kv_heads capacity dim"]
_Tree = TypeVar("_Tree")


class KVCache(struct.PyTreeNode):
    """All layers share one buffer, which is updated in place and never sliced by layer."""

    keys: Buffer
    values: Buffer
    length: Int[Array, " batch"]
    placement: Placement = struct.field(pytree_node=False)

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: DTypeLike, placement: Placement) -> "KVCache":
        buffers = (jnp.zeros(shape, dtype) for _ in range(2))
        return pinned(KVCache(*buffers, jnp.zeros(shape[0], "int32"), placement), placement)

    @property
    def spec(self) -> P:
        return P(self.placement.rows(len(self.length)), None, self.placement.heads)

    def write(
        self,
        layer: Int[Array, ""] | int,
        block: Block,
        keys: Float[Array, "batch width kv_heads dim"],
        values: Float[Array, "batch width kv_heads dim"],
    ) -> Self:
        """Stores one layer's keys and values for a block, past the committed length."""
        slots = jnp.where(block.live, self._provisional(block.tokens.shape[1]), self.keys.shape[3])
        put = self.placement.per_shard(_put, (*[self.spec] * 2, P(self.spec[0]), P()), self.spec)
        return self.replace(
            keys=put(self.keys, keys, slots, layer), values=put(self.values, values, slots, layer)
        )

    def compact(self, path: Int[Array, "batch depth"]) -> Self:
        """Moves the provisional slots on `path` to the front of the provisional part."""
        slots = self.length[:, None] + path, self._provisional(path.shape[1])
        move = self.placement.per_shard(_move, (self.spec, *[P(self.spec[0])] * 2), self.spec)
        return self.replace(keys=move(self.keys, *slots), values=move(self.values, *slots))

    def _provisional(self, width: int) -> Int[Array, "batch width"]:
        return self.length[:, None] + jnp.arange(width)[None, :]


def pinned(tree: _Tree, placement: Placement) -> _Tree:
    """The tree with its caches in their shards, and all else on every device.

    So any host can read the rest, and every program hands on a state as it takes one.
    """

    def pin(node: Any) -> Any:
        if isinstance(node, SlotCache):  # its buffers lie where the user has put them
            return node.replace(length=placement.constrain(node.length))
        if not isinstance(node, KVCache):
            return placement.constrain(node)
        keys, values = placement.constrain((node.keys, node.values), *node.spec)
        rest = placement.constrain(node.replace(keys=None, values=None))
        return rest.replace(keys=keys, values=values)

    if placement.mesh is None:
        return tree
    return jax.tree.map(pin, tree, is_leaf=lambda node: isinstance(node, KVCache | SlotCache))


def _put(
    buffer: Buffer, new: Float[Array, "batch width kv_heads dim"], slots: Array, layer: Array
) -> Buffer:
    rows = jnp.arange(len(buffer))[:, None]
    return buffer.at[rows, layer, :, slots].set(new.astype(buffer.dtype), mode="drop")


def _move(buffer: Buffer, source: Int[Array, "batch n"], front: Int[Array, "batch n"]) -> Buffer:
    rows = jnp.arange(len(buffer))[:, None]
    return buffer.at[rows, :, :, front].set(buffer[rows, :, :, source], mode="drop")
