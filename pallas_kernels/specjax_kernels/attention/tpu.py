"""This module computes verification attention on a TPU.

The grid's last axis runs over a list of the live blocks of all rows, whose length is known only at
run time. So neither spare capacity nor a finished row takes a step, and Pallas copies each block
while the one before is in use, across rows too. A block holds as many K/V heads as fit on the chip.
Two cores take different heads or tiles (see `tiles`) if there are any, and else split each row.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels import blocks
from specjax_kernels.attention import tiles

_LANES = 128  # on the chip, an array's last axis is padded to a multiple of this
_BUDGET = 10 * 2**20  # for blocks and scratch, of the 16 MiB that the smallest chip gives a kernel


class _Schedule(NamedTuple):
    """A `_Schedule` holds the scalars that tell each step of the grid what to read.

    Attributes:
        rows: The row of each step.
        firsts: The first step of each row, and then the number of steps.
        lengths: Each row's committed slots.
        begins: The first slot that each row sees.
        ends: One past the last.
        layer: The layer's index, as an array of one.
    """

    rows: Any
    firsts: Any
    lengths: Any
    begins: Any
    ends: Any
    layer: Any

    def at(self, split: Array, step: Array, slots: int, splits: int) -> tuple[Array, Array, Array]:
        """Returns a step's row, its block of `slots`, and one past the last block of its split."""
        row = self.rows[step]
        first, stop = tiles.share(self.begins[row], self.ends[row], slots, split, splits)
        return row, first + step - self.firsts[row], stop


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
    dtype: DTypeLike,
    interpret: bool,
) -> Float[Array, "batch width heads dim"]:
    """Returns `verification_attention`, computed by the TPU kernel."""
    batch, width, heads, dim = queries.shape
    kv_heads, capacity = keys.shape[2:4]
    sizes = blocks.lookup("attention", "pallas-tpu").sizes
    tile = min(sizes["lines"], 16 * pl.cdiv(width * heads // kv_heads, 16))
    slots = math.gcd(sizes["slots"], capacity) if ring else min(sizes["slots"], capacity)
    begins, ends = tiles.live_range(lengths, visible, starts, capacity, ring)
    lines, words, starts, bias = tiles.by_line(queries, visible, starts, bias, kv_heads, tile)
    tile_count, block_count = lines.shape[2] // tile, pl.cdiv(capacity, slots)

    room = _BUDGET - 2 * 4 * (words.shape[1] + 1) * tile * _LANES  # after the mask and the starts
    fitting = room // _bytes_of_a_head(tile, slots, dim, keys.dtype, bias is not None)
    for_one_core = kv_heads // pl.cdiv(sizes["programs"], tile_count)
    together = blocks.largest_divisor(kv_heads, min(fitting, for_one_core))
    groups = kv_heads // together
    splits = tiles.splits(sizes["programs"], groups * tile_count, capacity, slots)

    first, stop = tiles.share(begins, ends, slots, jnp.zeros_like(begins), splits)
    firsts = jnp.cumulative_sum(stop - first, include_initial=True)
    # In a ring, a row may begin and end in the same block, which it then reads twice.
    steps = jnp.arange(batch * pl.cdiv(block_count + ring, splits))
    rows = (steps[:, None] >= firsts[None, 1:-1]).sum(axis=1, dtype=jnp.int32)

    def spec(shape: tuple[int | None, ...], index: Callable[..., tuple[Any, ...]]) -> pl.BlockSpec:
        def in_grid(split: Array, h: Array, t: Array, step: Array, *scalars: Any) -> Any:
            schedule = _Schedule(*scalars)
            row, block, stop = schedule.at(split, step, slots, splits)
            # A split that has run out repeats an index, for which Pallas skips the copy.
            place = lax.rem(jnp.maximum(jnp.minimum(block, stop - 1), 0), jnp.int32(block_count))
            return index(b=row, h=h, t=t, place=place, split=split, layer=schedule.layer[0])

        return pl.BlockSpec(shape, in_grid)

    start_spec = spec((None, None, tile, 1), lambda b, t, **_: (b, 0, t, 0))
    bias_spec = spec((None, together, tile, slots), lambda b, h, t, place, **_: (b, h, t, place))
    cache_spec = spec(
        (None, None, together, slots, dim), lambda b, layer, h, place, **_: (b, layer, h, place, 0)
    )
    is_finished = splits == 1 and sinks is None  # or else the kernel writes a whole `Partial`
    parts = (dim,) if is_finished else (1, 1, dim)
    outputs = pl.pallas_call(
        functools.partial(_kernel, splits=splits),
        out_shape=[
            jax.ShapeDtypeStruct((batch * splits, *lines.shape[1:3], n), jnp.float32) for n in parts
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(_Schedule._fields),
            grid=(splits, groups, tile_count, jnp.maximum(firsts[-1], 1)),
            in_specs=[
                spec((None, together, tile, dim), lambda b, h, t, **_: (b, h, t, 0)),
                spec((None, words.shape[1], tile, 1), lambda b, t, **_: (b, 0, t, 0)),
                None if starts is None else start_spec,
                None if bias is None else bias_spec,
                cache_spec,
                cache_spec,
            ],
            out_specs=[
                spec(
                    (None, together, tile, n),
                    lambda b, split, h, t, **_: (b * splits + split, h, t, 0),
                )
                for n in parts
            ],
            scratch_shapes=[pltpu.VMEM((together, tile, n), jnp.float32) for n in (1, 1, dim)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
        name="verification_attention",
    )(rows, firsts, lengths, begins, ends, layer[None], lines, words, starts, bias, keys, values)
    output = outputs[0] if is_finished else _merge(outputs, splits, sinks)
    return tiles.from_lines(output, begins < ends, queries.shape).astype(dtype)


def _bytes_of_a_head(tile: int, slots: int, dim: int, dtype: DTypeLike, has_bias: bool) -> int:
    """Returns the on-chip memory for one K/V head, in which inputs and outputs are held twice."""
    dim = _LANES * pl.cdiv(dim, _LANES)
    inputs = (2 * slots + tile) * dim * jnp.dtype(dtype).itemsize + 4 * tile * slots * has_bias
    partial = 4 * tile * (dim + 2 * _LANES)
    return 2 * inputs + 3 * partial


def _kernel(*refs: Any, splits: int) -> None:
    """Adds one cache block to a tile's online softmax, and writes the result after a row's last."""
    schedule, (lines, words, starts, bias, keys, values) = _Schedule(*refs[:6]), refs[6:12]
    outputs, scratch = refs[12:-3], refs[-3:]
    (together, slots, _), step = keys.shape, pl.program_id(3)
    row, block, stop = schedule.at(pl.program_id(0), step, slots, splits)
    length, begin, end = schedule.lengths[row], schedule.begins[row], schedule.ends[row]

    @pl.when(step == schedule.firsts[row])
    def _start() -> None:
        for ref, value in zip(scratch, (tiles.FLOOR, 0, 0), strict=True):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    @pl.when(block < stop)
    def _absorb() -> None:
        slot = block * slots + lax.broadcasted_iota(jnp.int32, values.shape[1:], 0)
        live = slot < end if starts is None else (slot >= begin) & (slot < end)
        bits = [words[i] for i in range(words.shape[0])]
        mask = (block * slots - length, bits, None if starts is None else starts[...] - length)

        def one_head(h: Array, _: None) -> None:
            partial = tiles.Partial(*(ref[h] for ref in scratch))
            inputs = (lines[h], keys[h], jnp.where(live, values[h], 0), *mask)
            partial = tiles.absorb(partial, *inputs, None if bias is None else bias[h])
            for ref, value in zip(scratch, partial, strict=True):
                ref[h] = value

        lax.fori_loop(0, together, one_head, None, unroll=True)

    @pl.when(step == schedule.firsts[row + 1] - 1)
    def _finish() -> None:
        if len(outputs) > 1:
            for output, part in zip(outputs, scratch, strict=True):
                output[...] = part[...]
        else:
            _, total, unnormalised = scratch
            outputs[0][...] = tiles.normalise(unnormalised[...], total[...])


def _merge(
    partials: list[Float[Array, "batch*splits kv_heads lines _"]],
    splits: int,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "batch kv_heads lines dim"]:
    """Combines the `Partial` of each split into attention. One that saw nothing gets no weight."""
    peak, total, output = (x.reshape(-1, splits, *x.shape[1:]) for x in partials)
    highest = peak.max(axis=1)
    weight = jnp.exp(peak - highest[:, None])
    total = tiles.with_sinks((weight * total).sum(axis=1), highest, sinks)
    return tiles.normalise((weight * output).sum(axis=1), total)
