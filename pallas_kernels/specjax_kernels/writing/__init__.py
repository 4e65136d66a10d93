"""This package writes to a K/V cache in place: a block's keys and values, or a path of a tree."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels import backends
from specjax_kernels.writing import reference
from specjax_kernels.writing.reference import Buffer

__all__ = ["Buffer", "compact", "store"]


def store(
    keys: Buffer,
    values: Buffer,
    lengths: Int[Array, " batch"],
    new_keys: Float[Array, "batch width kv_heads dim"],
    new_values: Float[Array, "batch width kv_heads dim"],
    live: Bool[Array, "batch width"],
    *,
    layer: Int[Array, ""] | int = 0,
    ring: bool = False,
    backend: str = "xla",
) -> tuple[Buffer, Buffer]:
    """Returns a cache's keys and values, with token `i` in slot `lengths[b] + i` of one layer.

    Tokens that are not `live` are dropped, and so are those past the capacity. In a `ring`, slot
    `s` lies at `s % capacity` instead, and the block must be no wider than the capacity.

    A value that is not finite is stored as zero, and its key as NaN. Attention masks a hidden
    slot's score, but multiplies its value by zero, which would leave NaN. With the NaN moved to
    the key, it reaches exactly the queries that see the slot.
    """
    new_keys, new_values = jnp.asarray(new_keys, keys.dtype), jnp.asarray(new_values, values.dtype)
    # 0 * values is NaN just where it must be. A literal NaN would trip `jax.debug_nans`.
    new_keys += 0 * new_values
    new_values = jnp.where(jnp.isfinite(new_values), new_values, 0)
    one_layer = (new_keys[:, :, None], new_values[:, :, None])
    return _write(keys, values, lengths, *one_layer, live, layer, ring, backend)


def compact(
    keys: Buffer,
    values: Buffer,
    lengths: Int[Array, " batch"],
    path: Int[Array, "batch depth"],
    *,
    ring: bool = False,
    backend: str = "xla",
) -> tuple[Buffer, Buffer]:
    """Returns a cache's keys and values with a path of provisional slots moved up, in all layers.

    Slot `lengths[b] + path[b, i]` goes to slot `lengths[b] + i`.
    """
    rows, slots = jnp.arange(len(path))[:, None], lengths[:, None] + path
    places = slots % keys.shape[3] if ring else slots
    kept = (jnp.asarray(keys)[rows, :, :, places], jnp.asarray(values)[rows, :, :, places])
    return _write(keys, values, lengths, *kept, jnp.ones(path.shape, bool), 0, ring, backend)


def _write(
    keys: Buffer,
    values: Buffer,
    lengths: Int[Array, " batch"],
    new_keys: Float[Array, "batch width written kv_heads dim"],
    new_values: Float[Array, "batch width written kv_heads dim"],
    live: Bool[Array, "batch width"],
    layer: Int[Array, ""] | int,
    ring: bool,
    backend: str,
) -> tuple[Buffer, Buffer]:
    """Returns the keys and values with a block written to one `layer`, or to all from layer 0."""
    kernel, interpret = backends.parse(backend, keys, ring)
    if ring and live.shape[1] > keys.shape[3]:
        raise ValueError(f"{live.shape[1]} tokens do not fit in a ring of {keys.shape[3]} slots")
    arguments = (keys, values, lengths, new_keys, new_values, live, jnp.int32(layer))
    if kernel == "xla":
        return backends.traced_once(reference.write, ring=ring)(*arguments)
    write = backends.kernel_module(__name__, kernel).write
    return backends.traced_once(write, ring=ring, interpret=interpret)(*arguments)
