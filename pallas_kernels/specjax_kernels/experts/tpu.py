"""This module multiplies tokens by their experts on a TPU.

The grid runs over the tiles in use, and each step fetches a block of its tile's expert. The tiles
of one expert follow each other, so the block is fetched once for them all.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from specjax_kernels.experts.tiles import Chosen, Inputs, Outputs, Stack, tile_rows, tiles_of

_LANES = 128
_BLOCK_BYTES = 2**21  # of weights, once they have the dtype of `x`


def multiply(
    x: Inputs, chosen: Chosen, weights: Stack, layer: Int[Array, ""], *, interpret: bool
) -> Outputs:
    """Returns `reference.multiply`, computed by the TPU kernel."""
    _, experts, outputs, inputs = weights.shape
    rows = tile_rows(chosen, experts, 16, 128)
    tiles = tiles_of(chosen, experts, rows)
    fitting = _BLOCK_BYTES // (inputs * x.dtype.itemsize)
    columns = min(outputs, max(_LANES, fitting // _LANES * _LANES))

    def of_expert(block: Array, tile: Array, owners: Any, layer: Any) -> Any:
        return layer[0], owners[tile], block, 0

    y = pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((*tiles.pairs.shape, outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(pl.cdiv(outputs, columns), jnp.maximum(tiles.used, 1)),
            in_specs=[
                pl.BlockSpec((None, rows, inputs), lambda _block, tile, *_: (tile, 0, 0)),
                pl.BlockSpec((None, None, columns, inputs), of_expert),
            ],
            out_specs=pl.BlockSpec((None, rows, columns), lambda block, tile, *_: (tile, 0, block)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
        name="expert_matmul",
    )(tiles.experts, layer[None], tiles.gather(x), weights)
    return tiles.scatter(y)


def _kernel(_owners: Any, _layer: Any, x_ref: Any, weights_ref: Any, y_ref: Any) -> None:
    y_ref[...] = lax.dot_general(
        x_ref[...],
        weights_ref[...].astype(x_ref.dtype),
        (((1,), (1,)), ((), ())),
        precision="highest" if x_ref.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
