"""This module runs a pass over the vocabulary as a Mosaic GPU kernel."""

# mypy: disable-error-code="attr-defined, call-arg"
# (The oldest JAX that the package supports has an earlier Mosaic GPU API.)

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Shaped

from specjax_kernels import blocks
from specjax_kernels.residual import tiles

THREADS = 128  # a warpgroup's threads, which share a tile equally


def map_tiles(
    fn: tiles.Pass,
    logits: Sequence[Float[Array, "batch vocab"]],
    columns: Sequence[Shaped[Array, "batch 1"]],
    *,
    interpret: bool,
) -> Sequence[Shaped[Array, "tiles batch 1"]]:
    """Returns the results of `fn` on each tile of the logits, with a warpgroup per row and tile."""
    if (lacking := THREADS - logits[0].shape[1]) > 0:
        logits = [jnp.pad(x, ((0, 0), (0, lacking)), constant_values=-jnp.inf) for x in logits]
    batch, vocab = logits[0].shape
    sizes = blocks.lookup("residual", "pallas-mosaic-gpu").sizes
    tile = min(sizes["tile"], vocab // THREADS * THREADS)
    # Each load takes one number: with an odd vocabulary, a wider load would be misaligned.
    layout = plgpu.Layout.WG_STRIDED((tile,), vec_size=1)

    def kernel(logit_refs: Sequence[Any], column_refs: Sequence[Any], *result_refs: Any) -> None:
        row, index = lax.axis_index("row"), lax.axis_index("tile")
        # Loads cannot be masked, so the last tile is shifted back, and the overlap is set to -inf.
        first = jnp.minimum(index * tile, vocab - tile)
        token = first + plgpu.layout_cast(lax.iota(jnp.int32, tile), layout)
        loaded = [
            plgpu.load(ref.at[row, pl.ds(first, tile)], layout=layout, optimized=False)
            for ref in logit_refs
        ]
        live = [jnp.where(token >= index * tile, x, -jnp.inf) for x in loaded]
        results = fn(token, live, [ref[row, 0] for ref in column_refs])
        for ref, result in zip(result_refs, results, strict=True):
            ref[index, row, 0] = result

    return plgpu.kernel(
        kernel,
        out_type=tiles.result_shapes(fn, logits, columns, pl.cdiv(vocab, tile)),
        grid=(batch, pl.cdiv(vocab, tile)),
        grid_names=("row", "tile"),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        kernel_name="sample_residual",
    )(list(logits), list(columns))
