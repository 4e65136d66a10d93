"""This module computes verification attention in plain JAX, densely over the whole cache."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def attend(
    queries: Float[Array, "batch width heads dim"],
    keys: Float[Array, "batch layers kv_heads capacity dim"],
    values: Float[Array, "batch layers kv_heads capacity dim"],
    lengths: Int[Array, " batch"],
    visible: Bool[Array, "batch width span"],
    layer: Int[Array, ""],
    starts: Int[Array, "batch width"] | None,
    bias: Float[Array, "batch width heads capacity"] | None,
    sinks: Float[Array, " heads"] | None,
    *,
    ring: bool,
) -> Float[Array, "batch width heads dim"]:
    """Returns `verification_attention`, computed in plain JAX."""
    batch, width, _, dim = queries.shape
    kv_heads, capacity = keys.shape[2:4]
    slot = jnp.arange(capacity)[None, None, :]
    if ring and starts is not None:  # each place holds the first slot from the row's start on
        begin = starts.min(axis=1)[:, None, None]
        slot = begin + (slot - begin) % capacity
    offset = slot - lengths[:, None, None]
    span = visible.shape[-1]
    provisional = jnp.take_along_axis(visible, jnp.clip(offset, 0, span - 1), axis=-1)
    seen = (offset < 0) | ((offset < span) & provisional)
    if starts is not None:
        seen &= slot >= starts[:, :, None]

    grouped = queries.reshape(batch, width, kv_heads, -1, dim)
    scores = _product("bwhgd,bhcd->bhgwc", grouped, keys[:, layer])
    if bias is not None:
        scores += bias.reshape(batch, width, kv_heads, -1, capacity).transpose(0, 2, 3, 1, 4)
    mask = seen[:, None, None]  # a finite floor keeps NaN out of a query that sees nothing
    scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    weights = mask * jax.nn.softmax(scores)
    if sinks is not None:  # the slots keep the share of the softmax that the sink leaves
        all_slots = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
        weights *= jax.nn.sigmoid(all_slots - sinks.reshape(1, kv_heads, -1, 1, 1))
    # A weight of zero does not silence a stale NaN.
    live_values = jnp.where(seen.any(axis=1)[:, None, :, None], values[:, layer], 0)
    output = _product("bhgwc,bhcd->bhgwd", weights.astype(values.dtype), live_values)
    return output.transpose(0, 3, 1, 2, 4).reshape(queries.shape)


def _product(subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Array:
    """Returns an einsum in full float32 precision."""
    return jnp.einsum(subscripts, a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")
