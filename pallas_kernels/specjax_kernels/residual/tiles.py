"""This module samples from the residual in two passes over tiles of the vocabulary.

The first pass finds the softmax normalisers, and the second finds each tile's winning token (see
`noise`). Only a few numbers per tile are written. Each Pallas back end supplies `map_tiles`, which
runs a pass as a kernel. A pass takes tiles of logits and *columns*, which hold one number per row.
A back end may also give it a single row without the row axis: vectors of logits, and scalars for
columns.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Int32, Shaped, UInt32

from specjax_kernels.residual import noise

Column = Shaped[Array, "rows 1"] | Shaped[Array, ""]
Logits = Float[Array, "*rows tile"]
# (token ids, logits with -inf past the vocabulary, one number per row each) -> results per row
Pass = Callable[[Int32[Array, "*rows tile"], Sequence[Logits], Sequence[Column]], Sequence[Column]]
# (a pass, whole logits, whole columns) -> each of its results, as [tiles, batch, 1]
MapTiles = Callable[[Pass, Sequence[Array], Sequence[Array]], Sequence[Array]]

_LOWEST = float(jnp.finfo(jnp.float32).min)


def sample(
    keys: UInt32[Array, "batch 2"],
    p: Float[Array, "batch vocab"],
    q: Float[Array, "batch vocab"] | Int[Array, " batch"],
    weight: Float[Array, " batch"],
    map_tiles: MapTiles,
    log1p: noise.Log1p,
) -> Int[Array, " batch"]:
    """Draws one token for each row as `sample_residual` does, with a back end's `map_tiles`."""
    logits = [p, q] if q.ndim == 2 else [p]
    moments = map_tiles(_moments, logits, [])
    p_terms = _normaliser(*moments[:2])
    q_terms = _normaliser(*moments[2:]) if q.ndim == 2 else [q[:, None]]
    words = keys.view(jnp.int32)
    columns = [words[:, :1], words[:, 1:], weight[:, None], *p_terms, *q_terms]
    score, token, p_score, p_token = map_tiles(functools.partial(_winners, log1p), logits, columns)
    return jnp.where(score.max(axis=0) > 0, _best(score, token), _best(p_score, p_token))[:, 0]


def result_shapes(
    fn: Pass, logits: Sequence[Array], columns: Sequence[Array], tiles: int
) -> list[jax.ShapeDtypeStruct]:
    """Returns the shapes and dtypes of the results of `map_tiles` for the pass `fn`."""
    results = jax.eval_shape(fn, jax.ShapeDtypeStruct(logits[0].shape, jnp.int32), logits, columns)
    return [jax.ShapeDtypeStruct((tiles, *r.shape), r.dtype) for r in results]


def store(results: Sequence[Column], refs: Sequence[Any]) -> None:
    """Writes each of a pass's results to its output reference."""
    for ref, result in zip(refs, results, strict=True):
        ref[...] = result


def _moments(
    token: Int32[Array, "*rows tile"], logits: Sequence[Logits], columns: Sequence[Column]
) -> list[Column]:
    """Returns the maximum and the sum of exp(x - maximum) for each tile of logits (pass one)."""
    results = []
    for tile in logits:
        peak = jnp.maximum(_each_row(jnp.max, tile), _LOWEST)
        results += [peak, _each_row(jnp.sum, jnp.exp(tile - peak))]
    return results


def _normaliser(
    peaks: Float[Array, "tiles batch 1"], totals: Float[Array, "tiles batch 1"]
) -> list[Column]:
    """Returns the `peak` and `scale` for which softmax(x) = exp(x - peak) * scale."""
    peak = peaks.max(axis=0)
    total = (totals * jnp.exp(peaks - peak[None])).sum(axis=0)
    return [peak, 1 / jnp.maximum(total, 1)]  # the total is under 1 only for a row of -inf


def _winners(
    log1p: noise.Log1p,
    token: Int32[Array, "*rows tile"],
    logits: Sequence[Logits],
    columns: Sequence[Column],
) -> list[Column]:
    """Returns a tile's best score and its token, under the residual and then under p (pass two)."""
    key_0, key_1, weight, p_peak, p_scale, *q_terms = columns
    p = jnp.exp(logits[0] - p_peak) * p_scale
    if len(logits) == 2:
        q = jnp.exp(logits[1] - q_terms[0]) * q_terms[1]
    else:
        q = (token == q_terms[0]).astype(p.dtype)
    arrival = noise.exponential((key_0, key_1), token, log1p)
    results = []
    for mass in (jnp.maximum(weight * p - q, 0), p):
        score = mass / arrival
        best = _each_row(jnp.max, score)
        # An argmax that every back end can compile.
        results += [best, _each_row(jnp.min, jnp.where(score == best, token, 2**31 - 1))]
    return results


def _each_row(reduce: Callable[..., Array], tile: Shaped[Array, "*rows tile"]) -> Column:
    """Reduces a tile over its tokens, to a column, or to a scalar if it has no row axis."""
    return reduce(tile, axis=-1, keepdims=tile.ndim > 1)


def _best(score: Float[Array, "tiles batch 1"], token: Int32[Array, "tiles batch 1"]) -> Column:
    """Returns, for each row, the winning token of the tile that has the highest score."""
    return jnp.take_along_axis(token, lax.argmax(score, 0, jnp.int32)[None], axis=0)[0]
