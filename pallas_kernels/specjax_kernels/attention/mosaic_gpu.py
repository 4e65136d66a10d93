"""This module computes verification attention on Hopper GPUs, with Mosaic GPU.

One warpgroup handles each tile of queries and each split of a row's cache (see `tiles`). Blocks of
the cache are copied into stages of shared memory while the tensor cores work on earlier ones.
"""

# mypy: disable-error-code="attr-defined, call-arg"
# (The oldest JAX that the package supports has an earlier Mosaic GPU API.)

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from specjax_kernels import blocks
from specjax_kernels.attention import tiles

LINES = 64  # the query lines that the tensor cores multiply at once
MIN_SLOTS, MAX_SLOTS = 64, 128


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
    """Returns `verification_attention`, computed by the Mosaic GPU kernel."""
    batch, width, heads, dim = queries.shape
    kv_heads, capacity = keys.shape[2:4]
    sizes = blocks.lookup("attention", "pallas-mosaic-gpu").sizes
    slots = min(max(sizes["block_bytes"] // (dim * keys.dtype.itemsize), MIN_SLOTS), MAX_SLOTS)
    slots = math.gcd(slots, capacity) if ring else slots
    bounds = tiles.live_range(lengths, visible, starts, capacity, ring)
    lines, words, starts, bias = tiles.by_line(queries, visible, starts, bias, kv_heads, LINES)
    words, starts = words[..., 0], None if starts is None else starts[:, 0, :, 0]
    if bias is not None:  # the kernel reads whole blocks of it, without checking bounds
        bias = jnp.pad(bias.astype(jnp.float32), [(0, 0)] * 3 + [(0, -capacity % slots)])
    tile_count = lines.shape[2] // LINES
    splits = tiles.splits(sizes["programs"], batch * kv_heads * tile_count, capacity, slots)

    # With one tile, its padding is not written out, since it can be larger than what a split reads.
    kept = lines.shape[2] if tile_count > 1 else 8 * pl.cdiv(width * heads // kv_heads, 8)
    per_line = jax.ShapeDtypeStruct((batch * splits, *lines.shape[1:3]), jnp.float32)
    peak, total, output = plgpu.kernel(
        functools.partial(_kernel, buffer=(sizes["stages"], slots, dim), splits=splits, ring=ring),
        out_type=[per_line, per_line, per_line.update(shape=(batch * splits, kv_heads, kept, dim))],
        grid=(batch * splits, kv_heads, tile_count),
        grid_names=("program", "kv_head", "tile"),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        kernel_name="verification_attention",
    )(lengths, *bounds, layer[None], lines, words, starts, bias, keys, values)
    merged = tiles.merge((peak[..., :kept, None], total[..., :kept, None], output), splits)
    return tiles.from_lines(merged, queries.shape)


def _kernel(*refs: Any, buffer: tuple[int, int, int], splits: int, ring: bool) -> None:
    """Attends from one tile to one split of the cache, and writes the unnormalised result."""
    *inputs, peaks, totals, outputs = refs
    (stages, _, dim), dtype = buffer, inputs[-1].dtype
    program, head = lax.axis_index("program"), lax.axis_index("kv_head")
    first_line = lax.axis_index("tile") * LINES
    tile = pl.ds(first_line, LINES)
    partial = pl.run_scoped(
        functools.partial(_attend_split, inputs, (program, head, tile), splits, ring),
        _shared((LINES, dim), dtype),
        *[_shared(buffer, dtype)] * 2,
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=2, num_barriers=stages),
    )
    plgpu.store(peaks.at[program, head, tile], partial.peak, optimized=False)
    plgpu.store(totals.at[program, head, tile], partial.total, optimized=False)

    def send(staged: Any) -> None:
        kept = min(LINES, outputs.shape[2])
        staged[...] = partial.output
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(
            staged.at[:kept], outputs.at[program, head, pl.ds(first_line, kept)]
        )
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(send, _shared((LINES, dim), jnp.float32))  # reuses the buffer's memory


def _attend_split(
    inputs: list[Any], place: tuple[Any, ...], splits: int, ring: bool, *scratch: Any
) -> tiles.Partial:
    """Returns the online softmax of one tile of queries over the cache blocks of one split."""
    lengths, begins, ends, layers, lines, words, starts, bias, keys, values = inputs
    queries, key_buffer, value_buffer, queries_arrived, arrived = scratch
    (program, head, tile), (stages, slots, dim) = place, key_buffer.shape
    row, split = lax.div(program, jnp.int32(splits)), lax.rem(program, jnp.int32(splits))
    length, begin, end, layer = lengths[row], begins[row], ends[row], layers[0]
    first, stop = tiles.share(begin, end, slots, split, splits)

    def stage_of(block: Int[Array, ""]) -> Int[Array, ""]:
        return lax.rem(block - first, jnp.int32(stages))

    def fetch(block: Int[Array, ""]) -> None:
        @pl.when(block < stop)
        def _() -> None:
            place = lax.rem(block, jnp.int32(keys.shape[3] // slots)) if ring else block
            at, stage = (row, layer, head, pl.ds(place * slots, slots)), stage_of(block)
            for cache, buffer in ((keys, key_buffer), (values, value_buffer)):
                plgpu.copy_gmem_to_smem(cache.at[at], buffer.at[stage], arrived.at[stage])

    plgpu.copy_gmem_to_smem(lines.at[row, head, tile], queries, queries_arrived)
    for ahead in range(stages):
        fetch(first + ahead)
    bits = [_load(words.at[row, i, tile]) for i in range(words.shape[1])]
    earliest = None if starts is None else _load(starts.at[row, tile]) - length
    plgpu.barrier_wait(queries_arrived)

    def absorb(block: Int[Array, ""], partial: tiles.Partial) -> tiles.Partial:
        stage, slot = stage_of(block), block * slots
        plgpu.barrier_wait(arrived.at[stage])
        _clear_outside(value_buffer.at[stage], begin - slot, end - slot)
        scores = _multiply_add(_filled(0, slots), queries, key_buffer.at[stage].transpose((1, 0)))
        if bias is not None:
            scores += _load(bias.at[row, head, tile, pl.ds(slot, slots)])
        seen = tiles.sees(
            slot - length + _in_registers(lax.broadcasted_iota(jnp.int32, scores.shape, 1)),
            [_broadcast_columns(word, slots) for word in bits],
            None if earliest is None else _broadcast_columns(earliest, slots),
        )
        peak = jnp.maximum(partial.peak, jnp.where(seen, scores, tiles.FLOOR).max(axis=1))
        weights = jnp.where(seen, jnp.exp(scores - _broadcast_columns(peak, slots)), 0.0)
        decay = jnp.exp(partial.peak - peak)
        output = _multiply_add(
            _broadcast_columns(decay, dim) * partial.output,
            weights.astype(values.dtype),
            value_buffer.at[stage],
        )
        fetch(block + stages)
        return tiles.Partial(peak, decay * partial.total + weights.sum(axis=1), output)

    empty = tiles.Partial(_filled(tiles.FLOOR), _filled(0), _filled(0, dim))
    return lax.fori_loop(first, stop, absorb, empty)


def _shared(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Returns a shared-memory type, in the tiles of 8 rows by 128 bytes that tensor cores read."""
    tiling = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))


def _clear_outside(values: Any, begin: Int[Array, ""], end: Int[Array, ""]) -> None:
    """Zeroes a block's values outside slots `begin` to `end`, since zero times NaN is NaN."""

    @pl.when((begin > 0) | (end < values.shape[0]))
    def _() -> None:
        slot = _in_registers(lax.broadcasted_iota(jnp.int32, values.shape, 0))
        values[...] = jnp.where((slot >= begin) & (slot < end), values[...], 0)
        plgpu.commit_smem()


def _multiply_add(addend: Float[Array, "m n"], a: Any, b: Any) -> Float[Array, "m n"]:
    """Returns `addend + a @ b`, computed on the tensor cores."""
    return pl.run_state(lambda sums: plgpu.wgmma(sums, a, b))(plgpu.ACC.init(addend))


def _broadcast_columns(x: Shaped[Array, " lines"], columns: int) -> Shaped[Array, "lines columns"]:
    return lax.broadcast_in_dim(x, (LINES, columns), [0])


def _filled(value: float, *columns: int) -> Float[Array, "lines *columns"]:
    """Returns a float32 array of shape `(LINES, *columns)` in registers, filled with `value`."""
    return _in_registers(jnp.full((LINES, *columns), value, jnp.float32))


def _load(ref: Any) -> Shaped[Array, "lines *columns"]:
    return _in_registers(plgpu.load(ref, optimized=False))


def _in_registers(x: Shaped[Array, "lines *columns"]) -> Shaped[Array, "lines *columns"]:
    """Returns a matrix in the tensor cores' register layout, or a vector in that of its rows."""
    return plgpu.layout_cast(x, plgpu.Layout.WGMMA if x.ndim == 2 else plgpu.Layout.WGMMA.reduce(1))
