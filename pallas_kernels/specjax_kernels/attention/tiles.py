"""What the attention kernels share: the tile layout, the online softmax and the split cache.

A *line* is one query head at one position of the block. The lines that share a K/V head form one
tile, so that each block of the cache is read once for all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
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
    earliest: Int[Array, "lines 1"] | None,
    bias: Float[Array, "lines slots"] | None,
) -> Partial:
    """Adds a block of slots, of which the first lies `first_offset` past the committed length.

    `earliest` is the offset of the first slot that each line sees.
    """
    scores = _product(queries, keys, contract=1)
    if bias is not None:
        scores += bias
    offset = first_offset + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    seen = sees(offset, words, earliest)

    peak = jnp.maximum(partial.peak, jnp.where(seen, scores, FLOOR).max(axis=1, keepdims=True))
    weights = jnp.where(seen, jnp.exp(scores - peak), 0.0)
    decay = jnp.exp(partial.peak - peak)
    return Partial(
        peak,
        decay * partial.total + weights.sum(axis=1, keepdims=True),
        decay * partial.output + _product(weights.astype(values.dtype), values, contract=0),
    )


def sees(
    offset: Int[Array, "lines slots"],
    words: Sequence[Int[Array, "lines #slots"]],
    earliest: Int[Array, "lines #slots"] | None,
) -> Bool[Array, "lines slots"]:
    """Whether each line sees the slot that lies `offset` past the committed length."""
    word = jnp.where(offset < 0, jnp.int32(-1), jnp.int32(0))
    for index, bits in enumerate(words):
        word = jnp.where(offset >> 5 == index, bits, word)
    seen = (word >> (offset & 31)) & 1 == 1
    return seen if earliest is None else seen & (offset >= earliest)


def splits(wanted: int, programs: int, capacity: int, slots: int) -> int:
    """Into how many parts to split each cache, to turn `programs` into as many as are `wanted`."""
    return min(pl.cdiv(wanted, programs), pl.cdiv(capacity, slots))


def share(
    begin: Int[Array, ""], end: Int[Array, ""], slots: int, split: Int[Array, ""], splits: int
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The first of a row's live blocks that falls to one split, and one past its last."""
    skipped, blocks = lax.div(begin, jnp.int32(slots)), pl.cdiv(end, jnp.int32(slots))
    each = pl.cdiv(blocks - skipped, jnp.int32(splits))
    first = skipped + split * each
    return first, jnp.minimum(first + each, blocks)


def merge(
    partials: Sequence[Float[Array, "batch*splits kv_heads lines _"]], splits: int
) -> Float[Array, "batch kv_heads lines dim"]:
    """Attention, from the `Partial` of each split. One that saw nothing gets no weight."""
    peak, total, output = (x.reshape(-1, splits, *x.shape[1:]) for x in partials)
    weight = jnp.exp(peak - peak.max(axis=1, keepdims=True))
    return normalise((weight * output).sum(axis=1), (weight * total).sum(axis=1))


def normalise(output: Float[Array, "*lines dim"], total: Float[Array, "*lines 1"]) -> Array:
    return output / jnp.where(total == 0, 1.0, total)


def live_range(
    lengths: Int[Array, " batch"],
    visible: Bool[Array, "batch width span"],
    starts: Int[Array, "batch width"] | None,
    capacity: int,
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """The first slot that any of a row's queries sees, and one past the last."""
    begins = jnp.zeros_like(lengths) if starts is None else starts.min(axis=1)
    ends = jnp.where(visible, jnp.arange(1, visible.shape[-1] + 1)[None, None, :], 0)
    return begins, jnp.minimum(lengths + ends.max(axis=(1, 2)), capacity).astype(jnp.int32)


def by_line(
    queries: Float[Array, "batch width heads dim"],
    visible: Bool[Array, "batch width span"],
    starts: Int[Array, "batch width"] | None,
    bias: Float[Array, "batch width heads capacity"] | None,
    kv_heads: int,
    tile: int,
) -> tuple[Array, Array, Array | None, Array | None]:
    """The same four, each laid out in whole tiles of lines."""
    group = queries.shape[2] // kv_heads
    return (
        to_lines(queries, kv_heads, tile),
        to_words(visible, group, tile),
        None if starts is None else to_columns(starts[..., None], group, tile),
        None if bias is None else to_lines(bias, kv_heads, tile),
    )


def to_lines(
    heads: Float[Array, "batch width heads size"], kv_heads: int, tile: int
) -> Float[Array, "batch kv_heads lines size"]:
    """Queries or biases as whole tiles of lines."""
    batch, width, _, size = heads.shape
    lines = heads.reshape(batch, width, kv_heads, -1, size).swapaxes(1, 2)
    return _pad_lines(lines.reshape(batch, kv_heads, -1, size), tile)


def to_words(
    visible: Bool[Array, "batch width span"], group: int, tile: int
) -> Int[Array, "batch words lines 1"]:
    """The provisional slots that each line sees, as bits in 32-bit words."""
    bits = jnp.pad(visible, ((0, 0), (0, 0), (0, -visible.shape[-1] % 32))).astype(jnp.int32)
    bits = bits.reshape(*visible.shape[:2], -1, 32)
    bits <<= jnp.arange(32, dtype=jnp.int32)[None, None, None]
    return to_columns(bits.sum(axis=-1, dtype=jnp.int32), group, tile)


def to_columns(
    numbers: Int[Array, "batch width count"], group: int, tile: int
) -> Int[Array, "batch count lines 1"]:
    """Numbers that belong to a query, for each of its `group` lines."""
    return _pad_lines(jnp.repeat(numbers, group, axis=1).swapaxes(1, 2)[..., None], tile)


def from_lines(
    lines: Float[Array, "batch kv_heads lines padded_dim"], shape: tuple[int, ...]
) -> Float[Array, "batch width heads dim"]:
    batch, width, heads, dim = shape
    kv_heads = lines.shape[1]
    lines = lines[:, :, : width * heads // kv_heads, :dim]
    return lines.reshape(batch, kv_heads, width, -1, dim).swapaxes(1, 2).reshape(shape)


def _pad_lines(x: Array, tile: int) -> Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % tile), (0, 0)))


def _product(a: Float[Array, "m k"], b: Float[Array, "_ _"], contract: int) -> Float[Array, "m n"]:
    # Both chips round float32 operands unless told not to.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    dimensions = (((1,), (contract,)), ((), ()))
    return lax.dot_general(a, b, dimensions, precision, preferred_element_type=jnp.float32)
