"""This module computes verification attention on a TPU.

The grid's last axis runs over the blocks of the cache. Where a chip has more cores than there are
tiles (see `tiles`), the cores take alternate blocks of a row.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels import blocks
from specjax_kernels.attention import tiles


def attend(
    queries: Float[Array, "batch width heads dim"],
    keys: Float[Array, "batch layers kv_heads capacity dim"],
    values: Float[Array, "batch layers kv_heads capacity dim"],
    lengths: Int[Array, " batch"],
    visible: Bool[Array, "batch width span"],
    layer: Int[Array, ""],
    starts: Int[Array, "batch width"] | None,
    bias: Float[Array, "batch width heads capacity"] | None,
    *,
    ring: bool,
    interpret: bool,
) -> Float[Array, "batch width heads dim"]:
    """Returns `verification_attention`, computed by the TPU kernel."""
    batch, width, heads, dim = queries.shape
    kv_heads, capacity = keys.shape[2:4]
    sizes = blocks.lookup("attention", "pallas-tpu").sizes
    tile = min(sizes["lines"], 16 * pl.cdiv(width * heads // kv_heads, 16))
    slots = math.gcd(sizes["slots"], capacity) if ring else min(sizes["slots"], capacity)
    bounds = tiles.live_range(lengths, visible, starts, capacity, ring)
    lines, words, starts, bias = tiles.by_line(queries, visible, starts, bias, kv_heads, tile)
    tile_count = lines.shape[2] // tile
    splits = tiles.splits(sizes["programs"], batch * kv_heads * tile_count, capacity, slots)

    def live_block(b: Array, block: Array, scalars: tuple[Any, ...]) -> Array:
        # The index is clamped to the live blocks. Pallas skips the copy when an index repeats.
        _, begins, ends, _ = scalars
        first = lax.div(begins[b], jnp.int32(slots))
        last = lax.div(jnp.maximum(ends[b] - 1, 0), jnp.int32(slots))
        return lax.rem(jnp.minimum(first + block, last), jnp.int32(pl.cdiv(capacity, slots)))

    def cache_block(b: Array, h: Array, _: Array, block: Array, *scalars: Any) -> tuple[Any, ...]:
        return b, scalars[-1][0], h, live_block(b, block, scalars), 0

    def bias_block(b: Array, h: Array, t: Array, block: Array, *scalars: Any) -> tuple[Any, ...]:
        return b, h, t, live_block(b, block, scalars)

    def spec(shape: tuple[int | None, ...], index: Callable[..., tuple[Any, ...]]) -> pl.BlockSpec:
        def in_grid(i: Array, h: Array, t: Array, step: Array, *scalars: Any) -> tuple[Any, ...]:
            row, block = _row_and_block(i, step, splits)
            return index(row, h, t, block, *scalars)

        return pl.BlockSpec(shape, in_grid)

    start_spec = spec((None, None, tile, 1), lambda b, h, t, *_: (b, 0, t, 0))
    cache_spec = spec((None, None, None, slots, dim), cache_block)
    parts = (1, 1, dim) if splits > 1 else (dim,)
    outputs = pl.pallas_call(
        functools.partial(_kernel, splits=splits),
        out_shape=[
            jax.ShapeDtypeStruct((batch * splits, *lines.shape[1:3], n), jnp.float32) for n in parts
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(
                batch * splits,
                kv_heads,
                tile_count,
                pl.cdiv(capacity + ring * slots, slots * splits),
            ),
            in_specs=[
                spec((None, None, tile, dim), lambda b, h, t, *_: (b, h, t, 0)),
                spec((None, words.shape[1], tile, 1), lambda b, h, t, *_: (b, 0, t, 0)),
                None if starts is None else start_spec,
                None if bias is None else spec((None, None, tile, slots), bias_block),
                cache_spec,
                cache_spec,
            ],
            out_specs=[
                pl.BlockSpec((None, None, tile, n), lambda *at: (*at[:3], 0)) for n in parts
            ],
            scratch_shapes=[pltpu.VMEM((tile, n), jnp.float32) for n in (1, 1, dim)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        interpret=pltpu.InterpretParams() if interpret else False,
        name="verification_attention",
    )(lengths, *bounds, layer[None], lines, words, starts, bias, keys, values)
    output = tiles.merge(outputs, splits) if splits > 1 else outputs[0]
    return tiles.from_lines(output, queries.shape)


def _row_and_block(
    program: Int[Array, ""], step: Int[Array, ""], splits: int
) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """Returns the batch row and the cache block for indices on the grid's first and last axes."""
    if splits == 1:
        return program, step
    row = lax.div(program, jnp.int32(splits))
    split = program - row * splits
    return row, step * splits + split


def _kernel(*refs: Any, splits: int) -> None:
    """Adds one cache block to a tile's online softmax, and writes the result after the last."""
    lengths, begins, ends, _, lines, words, starts, bias, keys, values = refs[:10]
    outputs, scratch = refs[10:-3], refs[-3:]
    program, step = pl.program_id(0), pl.program_id(3)
    row, block = _row_and_block(program, step, splits)
    length, begin, end = lengths[row], begins[row], ends[row]
    first = (lax.div(begin, jnp.int32(keys.shape[0])) + block) * keys.shape[0]

    def save(partial: tiles.Partial) -> None:
        for ref, value in zip(scratch, partial, strict=True):
            ref[...] = value

    @pl.when(step == 0)
    def _start() -> None:
        save(tiles.empty(*lines.shape))

    @pl.when((first < end) & (begin < end))
    def _absorb() -> None:
        slot = first + lax.broadcasted_iota(jnp.int32, values.shape, 0)
        live = slot < end if starts is None else (slot >= begin) & (slot < end)
        live_keys, live_values = (jnp.where(live, ref[...], 0) for ref in (keys, values))
        partial = tiles.Partial(*(ref[...] for ref in scratch))
        bits = [words[i] for i in range(words.shape[0])]
        earliest = None if starts is None else starts[...] - length
        inputs = (lines[...], live_keys, live_values, first - length, bits, earliest)
        save(tiles.absorb(partial, *inputs, None if bias is None else bias[...]))

    @pl.when(step == pl.num_programs(3) - 1)
    def _finish() -> None:
        if splits > 1:
            for output, part in zip(outputs, scratch, strict=True):
                output[...] = part[...]
        else:
            _, total, unnormalised = scratch
            outputs[0][...] = tiles.normalise(unnormalised[...], total[...])
