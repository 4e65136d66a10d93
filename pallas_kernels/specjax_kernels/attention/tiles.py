"""What the TPU and Triton attention kernels share: the tile layout and the online softmax.

A *line* is one query head at one position of the block. The lines that share a K/V head form one
tile, so that each block of the cache is read once for all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

# Finite, so that a line that has seen nothing gets a weight of zero rather than exp(-inf + inf).
FLOOR = -1e30


class Partial(NamedTuple):
    """A softmax over the slots seen so far, not yet normalised."""

    peak: Float[Array, "lines 1"]
    total: Float[Array, "lines 1"]
    output: Float[Array, "lines dim"]


def empty(lines: int, dim: int) -> Partial:
    zeros = jnp.zeros((lines, 1), jnp.float32)
    return Partial(zeros + FLOOR, zeros, jnp.zeros((lines, dim), jnp.float32))


def absorb(
    partial: Partial,
    queries: Float[Array, "lines dim"],
    keys: Float[Array, "slots dim"],
    values: Float[Array, "slots dim"],
    first_offset: Int[Array, ""],
    words: Sequence[Int[Array, "lines 1"]],
) -> Partial:
    """Adds a block of slots, of which the first lies `first_offset` past the committed length."""
    scores = _product(queries, keys, contract=1)
    offset = first_offset + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    word = jnp.where(offset < 0, jnp.int32(-1), jnp.int32(0))
    for index, bits in enumerate(words):
        word = jnp.where(offset >> 5 == index, bits, word)
    seen = (word >> (offset & 31)) & 1 == 1

    peak = jnp.maximum(partial.peak, jnp.where(seen, scores, FLOOR).max(axis=1, keepdims=True))
    weights = jnp.where(seen, jnp.exp(scores - peak), 0.0)
    decay = jnp.exp(partial.peak - peak)
    return Partial(
        peak,
        decay * partial.total + weights.sum(axis=1, keepdims=True),
        decay * partial.output + _product(weights.astype(values.dtype), values, contract=0),
    )


def normalise(output: Float[Array, "*lines dim"], total: Float[Array, "*lines 1"]) -> Array:
    return output / jnp.where(total == 0, 1.0, total)


def live_ends(
    lengths: Int[Array, " batch"], visible: Bool[Array, "batch width span"], capacity: int
) -> Int[Array, " batch"]:
    """One past the last slot that any of a row's queries sees."""
    ends = jnp.where(visible, jnp.arange(1, visible.shape[-1] + 1)[None, None, :], 0)
    return jnp.minimum(lengths + ends.max(axis=(1, 2)), capacity).astype(jnp.int32)


def to_lines(
    queries: Float[Array, "batch width heads dim"],
    visible: Bool[Array, "batch width span"],
    kv_heads: int,
    tile: int,
) -> tuple[Float[Array, "batch kv_heads lines dim"], Int[Array, "batch words lines 1"]]:
    """The queries as whole tiles of lines, and what each line sees as bits in 32-bit words."""
    batch, width, heads, dim = queries.shape
    group = heads // kv_heads
    padding = ((0, 0), (0, 0), (0, -(width * group) % tile), (0, 0))
    lines = queries.reshape(batch, width, kv_heads, group, dim).swapaxes(1, 2)
    lines = lines.reshape(batch, kv_heads, width * group, dim)

    bits = jnp.pad(visible, ((0, 0), (0, 0), (0, -visible.shape[-1] % 32))).astype(jnp.int32)
    bits = bits.reshape(batch, width, -1, 32) << jnp.arange(32, dtype=jnp.int32)[None, None, None]
    words = jnp.repeat(bits.sum(axis=-1, dtype=jnp.int32), group, axis=1).swapaxes(1, 2)
    return jnp.pad(lines, padding), jnp.pad(words[..., None], padding)


def from_lines(
    lines: Float[Array, "batch kv_heads lines padded_dim"], shape: tuple[int, ...]
) -> Float[Array, "batch width heads dim"]:
    batch, width, heads, dim = shape
    kv_heads = lines.shape[1]
    lines = lines[:, :, : width * heads // kv_heads, :dim]
    return lines.reshape(batch, kv_heads, width, -1, dim).swapaxes(1, 2).reshape(shape)


def _product(a: Float[Array, "m k"], b: Float[Array, "_ _"], contract: int) -> Float[Array, "m n"]:
    # Both chips round float32 operands unless told not to.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    dimensions = (((1,), (contract,)), ((), ()))
    return lax.dot_general(a, b, dimensions, precision, preferred_element_type=jnp.float32)
