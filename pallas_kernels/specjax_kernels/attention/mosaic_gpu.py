"""This module computes verification attention on Hopper GPUs, with Mosaic GPU.

One warpgroup handles each tile of queries and each split of a row's cache (see `tiles`). Blocks of
the cache are copied into stages of shared memory while the tensor cores work on earlier ones. A
second kernel merges the splits. A split without live blocks writes nothing, and is not read.
"""

# mypy: disable-error-code="attr-defined, call-arg"
# (The oldest JAX that the package supports has an earlier Mosaic GPU API.)

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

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
_AT_ONCE = 8  # the splits whose loads are in flight together while they are merged


class _Plan(NamedTuple):
    """A `_Plan` holds what is fixed when the attention kernel is traced."""

    stages: int
    slots: int
    splits: int
    ring: bool
    multiply_add: Callable[..., Array]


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
    # With one tile, its padding stays out of memory, since it can be more than a split reads.
    kept = lines.shape[2] if tile_count > 1 else 8 * pl.cdiv(width * heads // kv_heads, 8)
    written = kept + 2  # the padding's peaks and totals are written, and take up to two lines' room
    programs = batch * kv_heads * tile_count
    splits = tiles.gpu_splits(sizes["programs"], programs, keys, slots, written)
    interpreter = plgpu.InterpretGPUParams(detect_races=True) if interpret else None
    is_limited = interpret and jax.__version_info__ < (0, 12, 1)
    multiply_add = _multiply_add_plainly if is_limited else _multiply_add
    per_line = jax.ShapeDtypeStruct((batch * splits, *lines.shape[1:3]), jnp.float32)
    peak, total, output = plgpu.kernel(
        functools.partial(_kernel, _Plan(sizes["stages"], slots, splits, ring, multiply_add)),
        out_type=[per_line, per_line, per_line.update(shape=(batch * splits, kv_heads, kept, dim))],
        grid=(batch * splits, kv_heads, tile_count),
        grid_names=("program", "kv_head", "tile"),
        interpret=interpreter,
        kernel_name="verification_attention",
    )(lengths, *bounds, layer[None], lines[:, :, :kept], words, starts, bias, keys, values)
    if splits == 1:
        total = tiles.with_sinks(total[..., :kept, None], peak[..., :kept, None], sinks)
        output = tiles.normalise(output, total)
        return tiles.from_lines(output, jnp.less(*bounds), queries.shape).astype(dtype)
    return plgpu.kernel(
        functools.partial(_merge, slots=slots, splits=splits),
        out_type=jax.ShapeDtypeStruct(queries.shape, dtype),
        grid=(batch, width, heads),
        grid_names=("row", "query", "head"),
        interpret=interpreter,
        kernel_name="merge_splits",
    )(*bounds, sinks, peak, total, output)


def _kernel(plan: _Plan, *refs: Any) -> None:
    """Runs one tile against one split of the cache, if that split has any live blocks."""
    program, (_, begins, ends) = lax.axis_index("program"), refs[:3]
    row, split = lax.div(program, jnp.int32(plan.splits)), lax.rem(program, jnp.int32(plan.splits))
    first, stop = tiles.share(begins[row], ends[row], plan.slots, split, plan.splits)
    pl.when(first < stop)(lambda: _run_split(plan, refs, (row, first, stop)))


def _run_split(plan: _Plan, refs: tuple[Any, ...], share: tuple[Any, ...]) -> None:
    """Attends to a `share` (a row and a range of blocks), and writes the unnormalised result."""
    *inputs, peaks, totals, outputs = refs
    dim, dtype = outputs.shape[-1], inputs[-1].dtype
    program, head = lax.axis_index("program"), lax.axis_index("kv_head")
    first_line = lax.axis_index("tile") * LINES
    tile = pl.ds(first_line, LINES)
    partial = pl.run_scoped(
        functools.partial(_attend_split, plan, inputs, (*share, head, tile)),
        _shared((LINES, dim), dtype),
        *[_shared((plan.stages, plan.slots, dim), dtype)] * 2,
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=2, num_barriers=plan.stages),
    )
    _store(peaks.at[program, head, tile], partial.peak)
    _store(totals.at[program, head, tile], partial.total)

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
    plan: _Plan, inputs: list[Any], work: tuple[Any, ...], *scratch: Any
) -> tiles.Partial:
    """Returns the online softmax of one tile of queries over the cache blocks of one split."""
    lengths, begins, ends, layers, lines, words, starts, bias, keys, values = inputs
    queries, key_buffer, value_buffer, queries_arrived, arrived = scratch
    (row, first, stop, head, tile), (stages, slots, dim) = work, key_buffer.shape
    length, begin, end, layer = lengths[row], begins[row], ends[row], layers[0]

    def stage_of(block: Int[Array, ""]) -> Int[Array, ""]:
        return lax.rem(block - first, jnp.int32(stages))

    def fetch(block: Int[Array, ""]) -> None:
        @pl.when(block < stop)
        def _() -> None:
            place = lax.rem(block, jnp.int32(keys.shape[3] // slots)) if plan.ring else block
            at, stage = (row, layer, head, pl.ds(place * slots, slots)), stage_of(block)
            for cache, buffer in ((keys, key_buffer), (values, value_buffer)):
                plgpu.copy_gmem_to_smem(cache.at[at], buffer.at[stage], arrived.at[stage])

    kept = min(LINES, lines.shape[2])  # the other lines hold anything, and no line reads another
    own = lines.at[row, head, pl.ds(tile.start, kept)]
    plgpu.copy_gmem_to_smem(own, queries.at[:kept], queries_arrived)
    for ahead in range(stages):
        fetch(first + ahead)
    bits = [_load(words.at[row, i, tile]) for i in range(words.shape[1])]
    earliest = None if starts is None else _load(starts.at[row, tile]) - length
    plgpu.barrier_wait(queries_arrived)

    def absorb(block: Int[Array, ""], partial: tiles.Partial) -> tiles.Partial:
        stage, slot = stage_of(block), block * slots
        plgpu.barrier_wait(arrived.at[stage])
        _clear_outside(value_buffer.at[stage], begin - slot, end - slot)
        transposed = key_buffer.at[stage].transpose((1, 0))
        scores = plan.multiply_add(_filled(0, slots), queries, transposed)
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
        output = plan.multiply_add(
            _broadcast_columns(decay, dim) * partial.output,
            weights.astype(values.dtype),
            value_buffer.at[stage],
        )
        fetch(block + stages)
        return tiles.Partial(peak, decay * partial.total + weights.sum(axis=1), output)

    empty = tiles.Partial(_filled(tiles.FLOOR), _filled(0), _filled(0, dim))
    return lax.fori_loop(first, stop, absorb, empty)


def _merge(begins: Any, ends: Any, sinks: Any, *refs: Any, slots: int, splits: int) -> None:
    """Combines one line's `Partial` from each split that had blocks, and writes its attention."""
    peaks, totals, outputs, result = refs
    row, query, head = map(lax.axis_index, ("row", "query", "head"))
    group = jnp.int32(result.shape[2] // peaks.shape[1])
    line = (lax.div(head, group), query * group + lax.rem(head, group))
    busy, at_once = tiles.busy_splits(begins[row], ends[row], slots, splits), min(splits, _AT_ONCE)

    def absorb(index: Int[Array, ""], carry: tuple[Array, ...]) -> tuple[Array, ...]:
        peak, total, output = carry
        for split in (index * at_once + i for i in range(at_once)):
            at = (row * splits + jnp.minimum(split, busy - 1), *line)
            own = peaks[at]
            higher = jnp.maximum(peak, own)
            decay = jnp.exp(peak - higher)
            weight = jnp.where(split < busy, jnp.exp(own - higher), 0.0)
            peak, total = higher, decay * total + weight * totals[at]
            output = decay * output + weight * _load(outputs.at[at])
        return peak, total, output

    zeros = _in_registers(jnp.zeros(result.shape[3], jnp.float32))
    empty = (jnp.float32(tiles.FLOOR), jnp.float32(0), zeros)
    peak, total, output = lax.fori_loop(0, pl.cdiv(busy, jnp.int32(at_once)), absorb, empty)
    if sinks is not None:
        total += jnp.exp(sinks[head] - peak)
    _store(result.at[row, query, head], tiles.normalise(output, total).astype(result.dtype))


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


def _multiply_add_plainly(addend: Float[Array, "m n"], a: Any, b: Any) -> Float[Array, "m n"]:
    """Returns `_multiply_add` in the only form that the interpreter of jax 0.11 knows.

    Both operands are in shared memory, and the accumulator starts at zero.
    """

    def product(staged: Any, sums: Any) -> Float[Array, "m n"]:
        staged[...] = a[...]
        plgpu.commit_smem()
        plgpu.wgmma(sums, staged, b)
        return sums[...]

    def with_sums(staged: Any) -> Float[Array, "m n"]:
        sums = plgpu.ACC((LINES, addend.shape[1]), addend.dtype)
        return pl.run_scoped(functools.partial(product, staged), sums)

    return addend + pl.run_scoped(with_sums, _shared(a.shape, a.dtype))


def _broadcast_columns(x: Shaped[Array, " lines"], columns: int) -> Shaped[Array, "lines columns"]:
    return lax.broadcast_in_dim(x, (LINES, columns), [0])


def _filled(value: float, *columns: int) -> Float[Array, "lines *columns"]:
    """Returns a float32 array of shape `(LINES, *columns)` in registers, filled with `value`."""
    return _in_registers(jnp.full((LINES, *columns), value, jnp.float32))


def _load(ref: Any) -> Shaped[Array, "lines *columns"]:
    return _in_registers(plgpu.load(ref, optimized=False))


def _store(ref: Any, x: Shaped[Array, " lines"]) -> None:
    """Writes a vector to global memory. From jax 0.12, narrow stores must be asked for."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, x, optimized=False)
    else:
        ref[...] = x


def _in_registers(x: Shaped[Array, "lines *columns"]) -> Shaped[Array, "lines *columns"]:
    """Returns a matrix in the tensor cores' register layout, or a vector in that of its rows."""
    return plgpu.layout_cast(x, plgpu.Layout.WGMMA if x.ndim == 2 else plgpu.Layout.WGMMA.reduce(1))
