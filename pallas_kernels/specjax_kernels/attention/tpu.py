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
    *,
    interpret: bool,
) -> Float[Array, "batch width heads dim"]:
    batch, width, heads, dim = queries.shape
    kv_heads, capacity = keys.shape[2:4]
    tile = min(MAX_LINES, 16 * pl.cdiv(width * heads // kv_heads, 16))
    slots = min(MAX_SLOTS, capacity)
    lines, words = tiles.to_lines(queries, visible, kv_heads, tile)

    def cache_block(b: Array, h: Array, _: Array, block: Array, *scalars: Any) -> tuple[Any, ...]:
        # Past the live part the index stays put, and a block that is already there is not copied.
        _, ends, layer = scalars
        last = lax.div(jnp.maximum(ends[b] - 1, 0), jnp.int32(slots))
        return b, layer[0], h, jnp.minimum(block, last), 0

    line_spec = pl.BlockSpec((None, None, tile, dim), lambda b, h, t, *_: (b, h, t, 0))
    word_spec = pl.BlockSpec((None, words.shape[1], tile, 1), lambda b, h, t, *_: (b, 0, t, 0))
    cache_spec = pl.BlockSpec((None, None, None, slots, dim), cache_block)
    output = pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct(lines.shape, jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(batch, kv_heads, lines.shape[2] // tile, pl.cdiv(capacity, slots)),
            in_specs=[line_spec, word_spec, cache_spec, cache_spec],
            out_specs=line_spec,
            scratch_shapes=[pltpu.VMEM((tile, n), jnp.float32) for n in (1, 1, dim)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")
        ),
        interpret=pltpu.InterpretParams() if interpret else False,
        name="verification_attention",
    )(lengths, tiles.live_ends(lengths, visible, capacity), layer[None], lines, words, keys, values)
    return tiles.from_lines(output, queries.shape)


def _kernel(*refs: Any) -> None:
    lengths, ends, _, lines, words, keys, values, output, *scratch = refs
    row, block = pl.program_id(0), pl.program_id(3)
    first, length, end = block * keys.shape[0], lengths[row], ends[row]

    def save(partial: tiles.Partial) -> None:
        for ref, value in zip(scratch, partial, strict=True):
            ref[...] = value

    @pl.when(block == 0)
    def _start() -> None:
        save(tiles.empty(*lines.shape))

    @pl.when(first < end)
    def _absorb() -> None:
        live = first + lax.broadcasted_iota(jnp.int32, values.shape, 0) < end
        live_keys, live_values = (jnp.where(live, ref[...], 0) for ref in (keys, values))
        partial = tiles.Partial(*(ref[...] for ref in scratch))
        bits = [words[i] for i in range(words.shape[0])]
        save(tiles.absorb(partial, lines[...], live_keys, live_values, first - length, bits))

    @pl.when(block == pl.num_programs(3) - 1)
    def _finish() -> None:
        _, total, unnormalised = scratch
        output[...] = tiles.normalise(unnormalised[...], total[...])
