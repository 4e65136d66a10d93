"""This module runs a pass over the vocabulary as a Triton kernel."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Float, Shaped

from specjax_kernels import blocks
from specjax_kernels.residual import tiles


def map_tiles(
    fn: tiles.Pass,
    logits: Sequence[Float[Array, "batch vocab"]],
    columns: Sequence[Shaped[Array, "batch 1"]],
    *,
    interpret: bool,
) -> Sequence[Shaped[Array, "tiles batch 1"]]:
    """Returns the results of `fn` on each tile of the logits, with a program per row and tile."""
    batch, vocab = logits[0].shape
    sizes = blocks.lookup("residual", "pallas-triton").sizes
    tile = min(sizes["tile"], pl.next_power_of_2(vocab))
    shapes = tiles.result_shapes(fn, logits, columns, pl.cdiv(vocab, tile))

    def kernel(logit_refs: Sequence[Any], column_refs: Sequence[Any], *result_refs: Any) -> None:
        token = pl.program_id(1) * tile + jnp.arange(tile, dtype=jnp.int32)[None, :]
        live = [pltriton.load(ref, mask=token < vocab, other=-jnp.inf) for ref in logit_refs]
        tiles.store(fn(token, live, [ref[...] for ref in column_refs]), result_refs)

    return pl.pallas_call(
        kernel,
        grid=(batch, pl.cdiv(vocab, tile)),
        in_specs=[
            [pl.BlockSpec((1, tile), lambda r, t: (r, t))] * len(logits),
            [pl.BlockSpec((1, 1), lambda r, t: (r, 0))] * len(columns),
        ],
        out_shape=shapes,
        out_specs=[pl.BlockSpec((None, 1, 1), lambda r, t: (t, r, 0))] * len(shapes),
        compiler_params=pltriton.CompilerParams(num_warps=sizes["warps"]),
        interpret=interpret,
        name="sample_residual",
    )(list(logits), list(columns))
