"""This module computes verification attention on a GPU, with Triton.

Several programs each attend to one split of a row's live cache (see `tiles`), and a second kernel
merges their results. A split without live blocks writes nothing, and is not read.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels import blocks
from specjax_kernels.attention import tiles

MIN_SIZE = 16  # the least that Triton allows for each side of a matrix product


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
    """Returns `verification_attention`, computed by the Triton kernel."""
    batch, width, heads, dim = queries.shape
    _, layers, kv_heads, capacity, _ = keys.shape
    sizes = blocks.lookup("attention", "pallas-triton").sizes
    count = width * heads // kv_heads
    tile = min(sizes["lines"], _padded(count))
    slots = min(128, _padded(sizes["block_bytes"] // (_padded(dim) * keys.dtype.itemsize)))
    bounds = tiles.live_range(lengths, visible, starts, capacity, ring)
    lines, words, starts, bias = tiles.by_line(queries, visible, starts, bias, kv_heads, tile)
    lines = jnp.pad(lines, ((0, 0), (0, 0), (0, 0), (0, _padded(dim) - dim)))
    tile_count = lines.shape[2] // tile
    splits = tiles.gpu_splits(sizes["programs"], batch * kv_heads * tile_count, keys, slots, count)

    # Grid axes: row and split together (the first axis is the only one that may be long), K/V
    # head, tile.
    row_spec = pl.BlockSpec((None,), lambda i, h, t: (i // splits,))
    cache_spec = pl.BlockSpec(
        (None, layers, None, capacity, dim), lambda i, h, t: (i // splits, 0, h, 0, 0)
    )
    start_spec = pl.BlockSpec((None, None, tile, 1), lambda i, h, t: (i // splits, 0, t, 0))
    bias_spec = pl.BlockSpec((None, None, tile, capacity), lambda i, h, t: (i // splits, h, t, 0))
    parts = (1, 1, dim)
    partials = pl.pallas_call(
        functools.partial(_kernel, slots=slots, splits=splits, ring=ring),
        grid=(batch * splits, kv_heads, tile_count),
        in_specs=[
            *[row_spec] * 3,
            pl.BlockSpec((None,), lambda *_: (0,)),
            pl.BlockSpec((None, None, tile, _padded(dim)), lambda i, h, t: (i // splits, h, t, 0)),
            pl.BlockSpec((None, words.shape[1], tile, 1), lambda i, h, t: (i // splits, 0, t, 0)),
            None if starts is None else start_spec,
            None if bias is None else bias_spec,
            cache_spec,
            cache_spec,
        ],
        out_shape=[
            jax.ShapeDtypeStruct((batch * splits, kv_heads, count, n), jnp.float32) for n in parts
        ],
        out_specs=[
            pl.BlockSpec((None, None, count, n), lambda i, h, t: (i, h, 0, 0)) for n in parts
        ],
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=sizes["stages"]),
        interpret=interpret,
        name="verification_attention",
    )(lengths, *bounds, layer[None], lines, words, starts, bias, keys, values)
    if splits == 1:
        output = tiles.normalise(partials[2], tiles.with_sinks(partials[1], partials[0], sinks))
        return tiles.from_lines(output, jnp.less(*bounds), queries.shape).astype(dtype)
    return pl.pallas_call(
        functools.partial(_merge, slots=slots, splits=splits),
        grid=(batch, width, heads),
        out_shape=jax.ShapeDtypeStruct(queries.shape, dtype),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="merge_splits",
    )(*bounds, sinks, *partials)


def _kernel(*refs: Any, slots: int, splits: int, ring: bool) -> None:
    """Attends from one tile to one split of the cache, and writes the unnormalised result."""
    length, begin, end, layer, queries = (ref[...] for ref in refs[:5])
    words, starts, bias, keys, values, *outputs = refs[5:]
    earliest = None if starts is None else starts[...] - length
    bits = [words[i] for i in range(words.shape[0])]
    column = jnp.arange(queries.shape[1])[None, :]

    def absorb(block: Int[Array, ""], partial: tiles.Partial) -> tiles.Partial:
        slot = block * slots + jnp.arange(slots)[:, None]
        live = (slot < end) & (column < keys.shape[-1])
        if starts is not None:
            live &= slot >= begin
        place = lax.rem(slot, jnp.int32(keys.shape[1])) if ring else slot
        live_keys, live_values = (
            pltriton.load(ref.at[layer, place, column], mask=live, other=0)
            for ref in (keys, values)
        )
        inputs = (queries, live_keys, live_values, block * slots - length, bits, earliest)
        return tiles.absorb(partial, *inputs, None if bias is None else load_bias(block))

    def load_bias(block: Int[Array, ""]) -> Float[Array, "lines slots"]:
        line, slot = jnp.arange(len(queries))[:, None], block * slots + jnp.arange(slots)[None, :]
        live = jnp.broadcast_to(slot < end, (len(queries), slots))
        return pltriton.load(bias.at[line, slot], mask=live, other=0)

    first, stop = tiles.share(begin, end, slots, pl.program_id(0) % splits, splits)
    partial = lax.fori_loop(first, stop, absorb, tiles.empty(*queries.shape))
    line = pl.program_id(2) * len(queries) + jnp.arange(len(queries))[:, None]
    for ref, value in zip(outputs, partial, strict=True):
        own = jnp.arange(value.shape[1])[None, :]
        wanted = (first < stop) & (line < ref.shape[0]) & (own < ref.shape[1])
        pltriton.store(ref.at[line, own], value, mask=wanted)


def _merge(begins: Any, ends: Any, sinks: Any, *refs: Any, slots: int, splits: int) -> None:
    """Combines one line's `Partial` from each split that had blocks, and writes its attention."""
    *partials, result = refs
    row, query, head = (pl.program_id(axis) for axis in range(3))
    (heads, dim), kv_heads = result.shape[2:], partials[0].shape[1]
    group = heads // kv_heads
    split, column = jnp.arange(_padded(splits))[:, None], jnp.arange(_padded(dim))
    is_busy = split < tiles.busy_splits(begins[row], ends[row], slots, splits)
    at = (row * splits + split, head // group, query * group + head % group)

    def load(ref: Any, own: Int[Array, " n"], other: float) -> Float[Array, "splits n"]:
        mask = is_busy & (own[None, :] < ref.shape[3])
        return pltriton.load(ref.at[(*at, own[None, :])], mask=mask, other=other)

    peak = load(partials[0], jnp.arange(1), tiles.FLOOR)
    highest = peak.max(axis=0)
    weight = jnp.exp(peak - highest[None, :])
    total = (weight * load(partials[1], jnp.arange(1), 0)).sum(axis=0)
    if sinks is not None:
        total += jnp.exp(sinks[head] - highest)
    output = tiles.normalise((weight * load(partials[2], column, 0)).sum(axis=0), total)
    target = result.at[row, query, head, column]
    pltriton.store(target, output.astype(result.dtype), mask=column < dim)


def _padded(size: int) -> int:
    """Returns `size` rounded up to one that Triton allows: a power of two, from `MIN_SIZE` on."""
    return max(MIN_SIZE, pl.next_power_of_2(size))
