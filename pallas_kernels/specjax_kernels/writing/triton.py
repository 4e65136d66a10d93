"""This module writes to a K/V cache in one Triton kernel, with a program a token and layer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels.writing.reference import Buffer, places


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
    """Returns `reference.write`, computed in place by the Triton kernel."""
    batch, width, written, kv_heads, dim = new_keys.shape
    capacity = keys.shape[3]

    def kernel(where: Any, first: Any, new: Any, _keys: Any, _values: Any, *buffers: Any) -> None:
        row, token, index = (pl.program_id(axis) for axis in range(3))
        head = jnp.arange(pl.next_power_of_2(kv_heads))[:, None]
        column = jnp.arange(pl.next_power_of_2(dim))[None, :]
        place, inside = where[row, token], (head < kv_heads) & (column < dim)

        @pl.when(place < capacity)
        def _() -> None:
            for part, buffer in enumerate(buffers):
                heads = pltriton.load(new.at[row, token, index, part, head, column], mask=inside)
                target = buffer.at[row, first[0] + index, head, place, column]
                pltriton.store(target, heads, mask=inside)

    new = jnp.stack([new_keys, new_values], axis=3)  # so that XLA prepares both in one launch
    return pl.pallas_call(
        kernel,
        grid=(batch, width, written),
        out_shape=(jax.ShapeDtypeStruct(keys.shape, keys.dtype),) * 2,
        input_output_aliases={3: 0, 4: 1},
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="write_cache",
    )(places(lengths, live, capacity, ring), layer[None], new, keys, values)
