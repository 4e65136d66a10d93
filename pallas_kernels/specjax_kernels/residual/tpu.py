"""This module runs a pass over the vocabulary as a TPU kernel."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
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
    """Returns the results of `fn` on each tile of the logits, taking a few rows at a time."""
    batch, vocab = logits[0].shape
    sizes = blocks.lookup("residual", "pallas-tpu").sizes
    rows, tile = min(sizes["rows"], batch), min(sizes["tile"], vocab)
    shapes = tiles.result_shapes(fn, logits, columns, pl.cdiv(vocab, tile))

    def kernel(logit_refs: Sequence[Any], column_refs: Sequence[Any], *result_refs: Any) -> None:
        token = pl.program_id(1) * tile + lax.broadcasted_iota(jnp.int32, (rows, tile), 1)
        live = [jnp.where(token < vocab, ref[...], -jnp.inf) for ref in logit_refs]
        tiles.store(fn(token, live, [ref[...] for ref in column_refs]), result_refs)

    return pl.pallas_call(
        kernel,
        grid=(pl.cdiv(batch, rows), pl.cdiv(vocab, tile)),
        in_specs=[
            [pl.BlockSpec((rows, tile), lambda r, t: (r, t))] * len(logits),
            [pl.BlockSpec((rows, 1), lambda r, t: (r, 0))] * len(columns),
        ],
        out_shape=shapes,
        out_specs=[pl.BlockSpec((None, rows, 1), lambda r, t: (t, r, 0))] * len(shapes),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=pltpu.InterpretParams() if interpret else False,
        name="sample_residual",
    )(list(logits), list(columns))
