"""This module computes verification attention on a GPU, with Triton.

Several programs each attend to one split of a row's live cache (see `tiles`), and their results are
merged outside the kernel.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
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
    *,
    ring: bool,
    interpret: bool,
) -> Float[Array, "batch width heads dim"]:
    """Returns `verification_attention`, computed by the Triton kernel."""
    batch, width, heads, dim = queries.shape
    _, layers, kv_heads, capacity, _ = keys.shape
    sizes = blocks.lookup("attention", "pallas-triton").sizes
    tile = min(sizes["lines"], _padded(width * heads // kv_heads))
    slots = min(128, _padded(sizes["block_bytes"] // (_padded(dim) * keys.dtype.itemsize)))
    bounds = tiles.live_range(lengths, visible, starts, capacity, ring)
    lines, words, starts, bias = tiles.by_line(queries, visible, starts, bias, kv_heads, tile)
    lines = jnp.pad(lines, ((0, 0), (0, 0), (0, 0), (0, _padded(dim) - dim)))
    tile_count = lines.shape[2] // tile
    splits = tiles.splits(sizes["programs"], batch * kv_heads * tile_count, capacity, slots)

    # Grid axes: row and split together (the first axis is the only one that may be long), K/V
    # head, tile.
    row_spec = pl.BlockSpec((None,), lambda i, h, t: (i // splits,))
    cache_spec = pl.BlockSpec(
        (None, layers, None, capacity, dim), lambda i, h, t: (i // splits, 0, h, 0, 0)
    )
    start_spec = pl.BlockSpec((None, None, tile, 1), lambda i, h, t: (i // splits, 0, t, 0))
    bias_spec = pl.BlockSpec((None, None, tile, capacity), lambda i, h, t: (i // splits, h, t, 0))
    parts = (1, 1, _padded(dim))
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
            jax.ShapeDtypeStruct((batch * splits, *lines.shape[1:3], n), jnp.float32) for n in parts
        ],
        out_specs=[pl.BlockSpec((None, None, tile, n), lambda *at: (*at, 0)) for n in parts],
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=sizes["stages"]),
        interpret=interpret,
        name="verification_attention",
    )(lengths, *bounds, layer[None], lines, words, starts, bias, keys, values)
    return tiles.from_lines(tiles.merge(partials, splits), queries.shape)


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
    for ref, value in zip(outputs, partial, strict=True):
        ref[...] = value


def _padded(size: int) -> int:
    """Returns `size` rounded up to one that Triton allows: a power of two, from `MIN_SIZE` on."""
    return max(MIN_SIZE, pl.next_power_of_2(size))
