"""This package computes attention from a block of draft tokens to a ragged cache and to itself."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels import backends
from specjax_kernels.attention import reference


def verification_attention(
    queries: Float[Array, "batch width heads dim"],
    keys: Float[Array, "batch layers kv_heads capacity dim"],
    values: Float[Array, "batch layers kv_heads capacity dim"],
    lengths: Int[Array, " batch"],
    visible: Bool[Array, "batch width span"],
    *,
    layer: Int[Array, ""] | int = 0,
    starts: Int[Array, "batch width"] | None = None,
    bias: Float[Array, "#batch width heads capacity"] | None = None,
    sinks: Float[Array, " heads"] | None = None,
    ring: bool = False,
    dtype: DTypeLike = jnp.float32,
    backend: str = "xla",
) -> Float[Array, "batch width heads dim"]:
    """Returns the softmax attention of each row's queries over one layer of that row's cache.

    Every query sees the first `lengths[b]` slots. The `span` slots after them hold provisional
    tokens, the block's own included, and query `i` sees slot `lengths[b] + j` where
    `visible[b, i, j]`: a triangle for a chain, the ancestors for a tree. Slots past the last
    visible one may hold anything, NaN included. Before it, a key may hold anything and reaches only
    the queries that see it, but values must be finite. A query that sees nothing gives zeros.

    With `starts`, query `i` skips the committed slots before `starts[b, i]`, as under a sliding
    window, and those that all of a row's queries skip may hold anything too. `bias` is added to
    the score of each slot. `sinks` gives each head one more score, of a slot that every query sees
    and whose value is zero, so that the weights of the others sum to less than 1.

    In a `ring`, slot `s` lies at `s % capacity`, while `lengths` and `starts` count on past the
    capacity. A row's slots, from its earliest start to its last visible one, must then number at
    most the capacity. A ring takes no `bias`, and `obstacle` says which capacities a kernel takes.

    The queries arrive already scaled. The cache arrives whole, with the index of a layer, because
    slicing the layer out would copy it. Products take the cache's dtype; sums are float32, and the
    result is rounded to `dtype`.
    """
    kernel, interpret = backends.parse(backend, keys, ring)
    if queries.shape[2] % keys.shape[2]:
        raise ValueError(f"{queries.shape[2]} query heads cannot share {keys.shape[2]} K/V heads")
    if ring and bias is not None:
        raise ValueError("attention over a ring takes no bias")
    if starts is not None:
        starts = jnp.clip(starts, 0, lengths[:, None]).astype(jnp.int32)
    if bias is not None:
        bias = jnp.broadcast_to(bias, (*queries.shape[:3], keys.shape[3]))
    if sinks is not None:
        sinks = sinks.astype(jnp.float32)
    queries = queries.astype(keys.dtype)
    arguments = (queries, keys, values, lengths, visible, jnp.int32(layer), starts, bias, sinks)
    if kernel == "xla":
        return reference.attend(*arguments, ring=ring).astype(dtype)
    attend = backends.kernel_module(__name__, kernel).attend
    return backends.traced_once(attend, ring=ring, dtype=dtype, interpret=interpret)(*arguments)
