"""This module holds what the attention kernels share: their layout and the online softmax.

A *line* is one query head at one position of the block. Lines that share a K/V head are grouped
into *tiles*, so that each block of the cache is read once for a whole tile. To occupy the whole
chip, a row's cache may be divided into *splits*, which separate programs attend to. Their
partial results are then merged.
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
    """A `Partial` is the state of an online softmax over the slots that have been seen so far.

    Attributes:
        peak: Each line's largest score.
        total: The sum of exp(score - peak).
        output: The sum of the values, weighted by exp(score - peak).
    """

    peak: Float[Array, "lines 1"]
    total: Float[Array, "lines 1"]
    output: Float[Array, "lines dim"]


def empty(lines: int, dim: int) -> Partial:
    """Returns the `Partial` of lines that have seen no slot yet."""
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
    """Returns the online softmax after one more block of cache slots.

    An *offset* is a slot's index minus the committed length. `first_offset` is that of the block's
    first slot, and `earliest` that of the first slot that each line sees. `words` is the mask of
    the provisional slots, from `to_words`.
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
    """Returns whether each line sees the slot that lies `offset` past the committed length."""
    word = jnp.where(offset < 0, jnp.int32(-1), jnp.int32(0))
    for index, bits in enumerate(words):
        word = jnp.where(offset >> 5 == index, bits, word)
    seen = (word >> (offset & 31)) & 1 == 1
    return seen if earliest is None else seen & (offset >= earliest)


def splits(wanted: int, programs: int, capacity: int, slots: int) -> int:
    """Returns how many splits of each row's cache turn `programs` into the `wanted` number.

    There are never more splits than the cache has blocks of `slots`.
    """
    return min(pl.cdiv(wanted, programs), pl.cdiv(capacity, slots))


def gpu_splits(
    wanted: int, programs: int, cache: Float[Array, "*_ capacity dim"], slots: int, lines: int
) -> int:
    """Returns `splits`, lowered until the partial results take under half of the cache's bytes.

    Each split writes a float32 `Partial` of so many `lines` for each K/V head.
    """
    capacity, dim = cache.shape[-2:]
    affordable = (capacity * dim * cache.dtype.itemsize - 1) // (4 * lines * (dim + 2))
    return max(1, min(splits(wanted, programs, capacity, slots), affordable))


def share(
    begin: Int[Array, "*rows"],
    end: Int[Array, "*rows"],
    slots: int,
    split: Int[Array, "*rows"],
    splits: int,
) -> tuple[Int[Array, "*rows"], Int[Array, "*rows"]]:
    """Returns the range of cache blocks that one split reads, as its first and one past its last.

    The blocks that hold slots `begin` to `end` are divided evenly among the splits.
    """
    skipped, count = _blocks(begin, end, slots)
    each = pl.cdiv(count, jnp.int32(splits))
    first = skipped + split * each
    return first, jnp.minimum(first + each, skipped + count)


def busy_splits(
    begin: Int[Array, ""], end: Int[Array, ""], slots: int, splits: int
) -> Int[Array, ""]:
    """Returns how many splits get any blocks from `share`. They are the first ones."""
    _, count = _blocks(begin, end, slots)
    return pl.cdiv(count, jnp.maximum(pl.cdiv(count, jnp.int32(splits)), 1))


def _blocks(
    begin: Int[Array, "*rows"], end: Int[Array, "*rows"], slots: int
) -> tuple[Int[Array, "*rows"], Int[Array, "*rows"]]:
    """Returns the first of the blocks that hold slots `begin` to `end`, and their number."""
    first = lax.div(begin, jnp.int32(slots))
    return first, jnp.where(begin < end, pl.cdiv(end, jnp.int32(slots)) - first, 0)


def normalise(output: Float[Array, "*lines dim"], total: Float[Array, "..."]) -> Array:
    """Returns `output / total`, which is zero for a line that saw nothing."""
    return output / jnp.where(total == 0, 1.0, total)


def with_sinks(
    total: Float[Array, "batch kv_heads lines 1"],
    peak: Float[Array, "batch kv_heads lines 1"],
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "batch kv_heads lines 1"]:
    """Returns the totals of a finished softmax, each with the weight of its head's sink added.

    A sink far above the peak makes the total infinite, and so rightly makes the attention zero.
    """
    if sinks is None:
        return total
    _, kv_heads, lines, _ = total.shape
    grouped = sinks.reshape(1, kv_heads, -1, 1)
    of_lines = jnp.tile(grouped, (1, 1, pl.cdiv(lines, grouped.shape[2]), 1))[:, :, :lines]
    return total + jnp.exp(of_lines - peak)


def live_range(
    lengths: Int[Array, " batch"],
    visible: Bool[Array, "batch width span"],
    starts: Int[Array, "batch width"] | None,
    capacity: int,
    ring: bool,
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """Returns, for each row, the first slot that any of its queries sees and one past the last."""
    begins = jnp.zeros_like(lengths) if starts is None else starts.min(axis=1)
    ends = jnp.where(visible, jnp.arange(1, visible.shape[-1] + 1)[None, None, :], 0)
    limit = begins + capacity if ring else capacity
    return begins, jnp.minimum(lengths + ends.max(axis=(1, 2)), limit).astype(jnp.int32)


def by_line(
    queries: Float[Array, "batch width heads dim"],
    visible: Bool[Array, "batch width span"],
    starts: Int[Array, "batch width"] | None,
    bias: Float[Array, "batch width heads capacity"] | None,
    kv_heads: int,
    tile: int,
) -> tuple[Array, Array, Array | None, Array | None]:
    """Returns the queries, mask, starts and bias, each laid out in whole tiles of lines.

    Those that are None stay None.
    """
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
    """Returns queries or biases grouped by K/V head, with their lines padded to whole tiles."""
    batch, width, _, size = heads.shape
    lines = heads.reshape(batch, width, kv_heads, -1, size).swapaxes(1, 2)
    return _pad_lines(lines.reshape(batch, kv_heads, -1, size), tile)


def to_words(
    visible: Bool[Array, "batch width span"], group: int, tile: int
) -> Int[Array, "batch words lines 1"]:
    """Returns the mask of the provisional slots that each line sees, as bits in 32-bit words."""
    bits = jnp.pad(visible, ((0, 0), (0, 0), (0, -visible.shape[-1] % 32))).astype(jnp.int32)
    bits = bits.reshape(*visible.shape[:2], -1, 32)
    bits <<= jnp.arange(32, dtype=jnp.int32)[None, None, None]
    return to_columns(bits.sum(axis=-1, dtype=jnp.int32), group, tile)


def to_columns(
    numbers: Int[Array, "batch width count"], group: int, tile: int
) -> Int[Array, "batch count lines 1"]:
    """Returns each query's numbers repeated for its `group` lines, and padded to whole tiles."""
    return _pad_lines(jnp.repeat(numbers, group, axis=1).swapaxes(1, 2)[..., None], tile)


def from_lines(
    lines: Float[Array, "batch kv_heads lines padded_dim"],
    is_written: Bool[Array, " batch"],
    shape: tuple[int, ...],
) -> Float[Array, "batch width heads dim"]:
    """Returns a kernel's output in the queries' `shape`, without padding. It undoes `to_lines`.

    The kernels write nothing for a row that sees nothing. Such a row becomes zeros.
    """
    batch, width, heads, dim = shape
    kv_heads = lines.shape[1]
    lines = lines[:, :, : width * heads // kv_heads, :dim]
    lines = jnp.where(is_written[:, None, None, None], lines, 0)
    return lines.reshape(batch, kv_heads, width, -1, dim).swapaxes(1, 2).reshape(shape)


def _pad_lines(x: Array, tile: int) -> Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % tile), (0, 0)))


def _product(a: Float[Array, "m k"], b: Float[Array, "_ _"], contract: int) -> Float[Array, "m n"]:
    """Returns the float32 product of `a` and `b`, contracted over axis `contract` of `b`."""
    # TPUs and GPUs both round float32 operands unless told not to.
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    dimensions = (((1,), (contract,)), ((), ()))
    return lax.dot_general(a, b, dimensions, precision, preferred_element_type=jnp.float32)
