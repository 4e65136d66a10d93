"""This module writes to a K/V cache in plain JAX, with one scatter for each of its two buffers."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Buffer = Float[Array, "batch layers kv_heads capacity dim"]


def write(
    keys: Buffer,
    values: Buffer,
    lengths: Int[Array, " batch"],
    new_keys: Float[Array, "batch width written kv_heads dim"],
    new_values: Float[Array, "batch width written kv_heads dim"],
    live: Bool[Array, "batch width"],
    layer: Int[Array, ""],
    *,
    ring: bool,
) -> tuple[Buffer, Buffer]:
    """Returns the keys and values with a block's live tokens in one `layer`, or in all."""
    rows, where = jnp.arange(len(lengths))[:, None], places(lengths, live, keys.shape[3], ring)
    is_whole = new_keys.shape[2] == keys.shape[1]
    at = (rows, slice(None) if is_whole else layer, slice(None), where)
    if not is_whole:
        new_keys, new_values = new_keys.squeeze(2), new_values.squeeze(2)
    return keys.at[at].set(new_keys, mode="drop"), values.at[at].set(new_values, mode="drop")


def places(
    lengths: Int[Array, " batch"], live: Bool[Array, "batch width"], capacity: int, ring: bool
) -> Int[Array, "batch width"]:
    """Returns where each token goes in its row. One that is dropped gets `capacity` or more."""
    slots = lengths[:, None] + jnp.arange(live.shape[1], dtype=jnp.int32)[None, :]
    return jnp.where(live, slots % capacity if ring else slots, capacity)
