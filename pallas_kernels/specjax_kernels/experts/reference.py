"""This module multiplies tokens by their experts in plain JAX."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax_kernels.experts.tiles import Chosen, Inputs, Outputs, Stack, tile_rows, tiles_of


def multiply(x: Inputs, chosen: Chosen, weights: Stack, layer: Int[Array, ""]) -> Outputs:
    """Returns `expert_matmul`, from a loop over the tiles in use. Padding gives any values.

    On a CPU, `lax.ragged_dot` would multiply every token by every expert.
    """
    _, experts, outputs, _ = weights.shape
    tiles = tiles_of(chosen, experts, min(len(x), tile_rows(chosen, experts, 8, 256)))
    tiled = tiles.gather(x)

    def one_tile(tile: Array, y: Array) -> Array:
        return y.at[tile].set(_product(tiled[tile], _matrix(weights, layer, tiles.experts[tile])))

    empty = jnp.zeros((*tiles.pairs.shape, outputs), jnp.float32)
    return tiles.scatter(lax.fori_loop(0, tiles.used, one_tile, empty))


def multiply_at_once(x: Inputs, chosen: Chosen, weights: Stack, layer: Int[Array, ""]) -> Outputs:
    """Returns `expert_matmul` without a loop, so that JAX can transpose it for a gradient.

    It copies an expert's matrix for each tile, which is up to twice a layer's weights.
    """
    experts = weights.shape[1]
    tiles = tiles_of(chosen, experts, -(-chosen.size // experts))
    y = tiles.scatter(_product(tiles.gather(x), weights[layer, tiles.experts]))
    return jnp.where(chosen[..., None] >= 0, y, 0)


def _matrix(weights: Stack, layer: Array, expert: Array) -> Array:
    """Returns one expert's matrix.

    XLA for CPUs would widen a whole bfloat16 stack to slice it, so the slice is taken of its bits.
    The barrier keeps that view in the loop, where it is fused and not copied.
    """
    if weights.dtype != jnp.bfloat16:
        return weights[layer, expert]
    weights, expert = lax.optimization_barrier((weights, expert))
    return weights.view(jnp.uint16)[layer, expert].view(jnp.bfloat16)


def _product(x: Array, matrices: Array) -> Array:
    return jnp.einsum(
        "...ri,...oi->...ro",
        x,
        matrices.astype(x.dtype),
        precision="highest" if x.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )
