"""Verification attention on a TPU: the grid's last axis walks the cache, block by block."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels.attention import tiles

MAX_LINES = 256
MAX_SLOTS = 512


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
    interpret: bool,
) -> Float[Array, "batch width heads dim"]:
    batch, width, heads, dim = queries.shape
    kv_heads, capacity = keys.shape[2:4]
    tile = min(MAX_LINES, 16 * pl.cdiv(width * heads // kv_heads, 16))
    slots = min(MAX_SLOTS, capacity)
    bounds = tiles.live_range(lengths, visible, starts, capacity)
    lines, words, starts, bias = tiles.by_line(queries, visible, starts, bias, kv_heads, tile)

    def live_block(b: Array, block: Array, scalars: tuple[Any, ...]) -> Array:
        # Outside the live part the index stays put, and a block that is there is not copied again.
        _, begins, ends, _ = scalars
        first = lax.div(begins[b], jnp.int32(slots))
        last = lax.div(jnp.maximum(ends[b] - 1, 0), jnp.int32(slots))
        return jnp.minimum(jnp.maximum(block, first), last)

    def cache_block(b: Array, h: Array, _: Array, block: Array, *scalars: Any) -> tuple[Any, ...]:
        return b, scalars[-1][0], h, live_block(b, block, scalars), 0

    def bias_block(b: Array, h: Array, t: Array, block: Array, *scalars: Any) -> tuple[Any, ...]:
        return b, h, t, live_block(b, block, scalars)

    line_spec = pl.BlockSpec((None, None, tile, dim), lambda b, h, t, *_: (b, h, t, 0))
    word_spec = pl.BlockSpec((None, words.shape[1], tile, 1), lambda b, h, t, *_: (b, 0, t, 0))
    start_spec = pl.BlockSpec((None, None, tile, 1), lambda b, h, t, *_: (b, 0, t, 0))
    bias_spec = pl.BlockSpec((None, None, tile, slots), bias_block)
    cache_spec = pl.BlockSpec((None, None, None, slots, dim), cache_block)
    output = pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct(lines.shape, jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(batch, kv_heads, lines.shape[2] // tile, pl.cdiv(capacity, slots)),
            in_specs=[
                line_spec,
                word_spec,
                None if starts is None else start_spec,
                None if bias is None else bias_spec,
                cache_spec,
                cache_spec,
            ],
            out_specs=line_spec,
            scratch_shapes=[pltpu.VMEM((tile, n), jnp.float32) for n in (1, 1, dim)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        interpret=pltpu.InterpretParams() if interpret else False,
        name="verification_attention",
    )(lengths, *bounds, layer[None], lines, words, starts, bias, keys, values)
    return tiles.from_lines(output, queries.shape)


def _kernel(*refs: Any) -> None:
    lengths, begins, ends, _, lines, words, starts, bias, keys, values, output, *scratch = refs
    row, block = pl.program_id(0), pl.program_id(3)
    first, length, begin, end = block * keys.shape[0], lengths[row], begins[row], ends[row]

    def save(partial: tiles.Partial) -> None:
        for ref, value in zip(scratch, partial, strict=True):
            ref[...] = value

    @pl.when(block == 0)
    def _start() -> None:
        save(tiles.empty(*lines.shape))

    @pl.when((first < end) & (first + keys.shape[0] > begin))
    def _absorb() -> None:
        slot = first + lax.broadcasted_iota(jnp.int32, values.shape, 0)
        live = slot < end if starts is None else (slot >= begin) & (slot < end)
        live_keys, live_values = (jnp.where(live, ref[...], 0) for ref in (keys, values))
        partial = tiles.Partial(*(ref[...] for ref in scratch))
        bits = [words[i] for i in range(words.shape[0])]
        earliest = None if starts is None else starts[...] - length
        inputs = (lines[...], live_keys, live_values, first - length, bits, earliest)
        save(tiles.absorb(partial, *inputs, None if bias is None else bias[...]))

    @pl.when(block == pl.num_programs(3) - 1)
    def _finish() -> None:
        _, total, unnormalised = scratch
        output[...] = tiles.normalise(unnormalised[...], total[...])
