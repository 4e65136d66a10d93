"""This module writes to a K/V cache on a TPU, without a scatter.

A TPU packs neighbouring slots into one word, so it cannot write a single slot. The kernel instead
reads each aligned *page* of slots that a row's tokens touch, puts them in, and writes it back.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels import blocks
from specjax_kernels.writing.reference import Buffer

_NARROW_PAGE, _WIDE_PAGE = 16, 128  # the slots of a page, for a round and for a prefill
_BLOCK_NUMBERS = 2**17  # the most in one block. The kernel holds 12 blocks in on-chip memory.


def write(
    keys: Buffer,
    values: Buffer,
    lengths: Int[Array, " batch"],
    new_keys: Float[Array, "batch width written kv_heads dim"],
    new_values: Float[Array, "batch width written kv_heads dim"],
    live: Bool[Array, "batch width"],
    layer: Int[Array, ""],
    *,
    ring: bool,
    interpret: bool,
) -> tuple[Buffer, Buffer]:
    """Returns `reference.write`, computed in place by the TPU kernel."""
    batch, width, written, kv_heads, dim = new_keys.shape
    capacity = keys.shape[3]
    slots = min(_NARROW_PAGE if width < _WIDE_PAGE else _WIDE_PAGE, capacity)
    heads = blocks.largest_divisor(kv_heads, _BLOCK_NUMBERS // (slots * max(dim, 128)))
    layers = blocks.largest_divisor(written, _BLOCK_NUMBERS // (heads * slots * max(dim, 128)))

    # A row's pages are all different, so no step reads what another is writing.
    count = pl.cdiv(capacity, slots)
    touched = min(pl.cdiv(width - 1, slots) + 1, count)
    pages = (lengths[:, None] // slots + jnp.arange(touched)[None, :]) % count
    place = (pages[:, :, None] * slots + jnp.arange(slots)[None, None, :]).reshape(batch, -1)
    token = (place - lengths[:, None]) % capacity if ring else place - lengths[:, None]
    at = (jnp.arange(batch)[:, None], jnp.clip(token, 0, width - 1))
    is_new = ((token >= 0) & (token < width) & live[at]).astype(jnp.int32)[:, :, None]
    aligned = [jnp.moveaxis(new[at], 1, 3) for new in (new_keys, new_values)]

    def in_cache(b: Array, group: Array, h: Array, i: Array, pages: Any, first: Any) -> Any:
        return b, first[0] + group, h, pages[b * touched + i], 0

    block = (None, layers, heads, slots, dim)
    new_spec = pl.BlockSpec(block, lambda b, group, h, i, *_: (b, group, h, i, 0))
    cache_specs = (pl.BlockSpec(block, in_cache),) * 2
    mask_spec = pl.BlockSpec((None, slots, 1), lambda b, _group, _h, i, *_: (b, i, 0))
    if interpret:  # the interpreter would return an aliased array padded to whole pages
        padding = [(0, 0)] * 3 + [(0, count * slots - capacity), (0, 0)]
        keys, values = jnp.pad(keys, padding), jnp.pad(values, padding)
    keys, values = pl.pallas_call(
        _kernel,
        out_shape=(jax.ShapeDtypeStruct(keys.shape, keys.dtype),) * 2,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(batch, written // layers, kv_heads // heads, touched),
            in_specs=[mask_spec, new_spec, new_spec, *cache_specs],
            out_specs=cache_specs,
        ),
        input_output_aliases={5: 0, 6: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 4),
        interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
        name="write_cache",
    )(pages.reshape(-1), layer[None], is_new, *aligned, keys, values)
    return keys[:, :, :, :capacity], values[:, :, :, :capacity]


def _kernel(_pages: Any, _layer: Any, is_new: Any, *refs: Any) -> None:
    """Writes one page of keys and one of values: new where `is_new`, and otherwise as they were."""
    mask = jnp.broadcast_to(is_new[...], refs[0].shape) != 0
    for new, old, output in refs[0::2], refs[1::2]:
        fresh, stale = (ref[...].astype(jnp.float32) for ref in (new, old))  # as wide as the mask
        output[...] = jnp.where(mask, fresh, stale).astype(output.dtype)
