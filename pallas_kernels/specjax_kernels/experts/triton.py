"""This module multiplies tokens by their experts in one Triton kernel.

A program takes one tile of pairs and some outputs. It reads its rows of `x` and its expert's
weights where they lie, and writes each result to its pair's place. An empty tile reads nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Int

from specjax_kernels.experts.tiles import Chosen, Inputs, Outputs, Stack, tile_rows, tiles_of

_MIN_SIDE = 16  # of a matrix product in Triton
_MAX_ROWS = 64
_STEP_BYTES = 256  # of each row of `x`, in one step of the loop over the inputs


def multiply(
    x: Inputs, chosen: Chosen, weights: Stack, layer: Int[Array, ""], *, interpret: bool
) -> Outputs:
    """Returns `reference.multiply`, computed by the Triton kernel."""
    (tokens, choices), (_, experts, outputs, inputs) = chosen.shape, weights.shape
    find: Callable[..., tuple[Array, Array]]
    tables: tuple[Array, ...]
    if tokens <= _MAX_ROWS:  # sorting would take more launches than the rest of the layer
        find, tables, count = _find_tile, (chosen,), min(experts, chosen.size)
    else:
        tiles = tiles_of(chosen, experts, tile_rows(chosen, experts, _MIN_SIDE, _MAX_ROWS))
        find, tables, count = _read_tile, (tiles.experts, tiles.pairs), len(tiles.experts)
    columns = 32 if count <= 16 else 64  # few tiles must still fill the card
    step = min(_STEP_BYTES // x.dtype.itemsize, _side(inputs))
    pairs_per_row = choices // x.shape[1]

    def kernel(table_refs: Any, layer_ref: Any, x_ref: Any, weights_ref: Any, y_ref: Any) -> None:
        expert, pairs = find(pl.program_id(1), experts, *table_refs)
        output = pl.program_id(0) * columns + jnp.arange(columns)
        is_used, is_output = (pairs >= 0)[:, None], output < outputs
        rows = (jnp.maximum(pairs, 0) // pairs_per_row)[:, None]

        def add(turn: Array, sums: Array) -> Array:
            span = (turn * step + jnp.arange(step))[None, :]
            inside = span < inputs if inputs % step else jnp.ones(span.shape, bool)
            left = pltriton.load(x_ref.at[rows, span], mask=is_used & inside, other=0)
            matrix = weights_ref.at[layer_ref[0], expert, output[:, None], span]
            right = pltriton.load(matrix, mask=is_output[:, None] & inside, other=0)
            return sums + lax.dot_general(
                left,
                right.astype(x.dtype),
                (((1,), (1,)), ((), ())),
                precision="highest" if x.dtype == jnp.float32 else None,
                preferred_element_type=jnp.float32,
            )

        @pl.when(jnp.max(pairs) >= 0)
        def _() -> None:
            zeros = jnp.zeros((len(pairs), columns), jnp.float32)
            sums = lax.fori_loop(0, pl.cdiv(inputs, step), add, zeros)
            # The interpreter writes masked places too, so they must lie outside the array.
            target = y_ref.at[jnp.where(is_used, pairs[:, None], chosen.size), output[None, :]]
            pltriton.store(target, sums, mask=is_used & is_output[None, :])

    y = pl.pallas_call(
        kernel,
        grid=(pl.cdiv(outputs, columns), count),
        out_shape=jax.ShapeDtypeStruct((chosen.size, outputs), jnp.float32),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name="expert_matmul",
    )(tables, layer[None], x.reshape(-1, inputs), weights)
    return y.reshape(tokens, choices, outputs)


def _read_tile(tile: Array, _: int, experts_ref: Any, pairs_ref: Any) -> tuple[Array, Array]:
    """Returns a tile's expert and pairs from the tables of `tiles_of`."""
    return experts_ref[tile], pairs_ref[tile, :]


def _find_tile(tile: Array, experts: int, chosen_ref: Any) -> tuple[Array, Array]:
    """Returns the expert and the pairs of a tile that has a row for each token.

    There is a tile for each expert, or for each pair if those are fewer. In that case an expert
    takes the tile of its first pair, and those of its other pairs stay empty.
    """
    tokens, choices = chosen_ref.shape
    token = jnp.arange(_side(tokens))[:, None]
    choice = jnp.arange(pl.next_power_of_2(choices))[None, :]
    inside = (token < tokens) & (choice < choices)
    chosen = pltriton.load(chosen_ref.at[token, choice], mask=inside, other=-1)
    pair = token * choices + choice
    if experts <= tokens * choices:
        return tile, jnp.max(jnp.where(chosen == tile, pair, -1), axis=1)
    expert = chosen_ref[tile // choices, tile % choices]
    pairs = jnp.max(jnp.where((chosen == expert) & (expert >= 0), pair, -1), axis=1)
    is_first = jnp.min(jnp.where(pairs < 0, tile, pairs)) == tile
    return expert, jnp.where(is_first, pairs, -1)


def _side(size: int) -> int:
    return max(_MIN_SIDE, pl.next_power_of_2(size))
