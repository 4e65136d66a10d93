"""This module wraps the native kernels of Gated DeltaNet, the twins of `delta_rule`'s functions.

They run the recurrence token by token, so a token has the same bits alone as in any chain or tree.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax_models.devices.delta_rule import (
    Constants,
    Factors,
    State,
    Tail,
    Tokens,
    Visible,
    parents_of,
)
from specjax_models.devices.native.build import Variant
from specjax_models.devices.native.ops import floats, kernel


def read(
    tokens: Tokens,
    constants: Constants,
    visible: Visible,
    state: State,
    tail: Tail,
    layer: Int[Array, ""] | int,
    *,
    epsilon: float,
    variant: Variant,
) -> tuple[Float[Array, "batch width outputs"], Factors]:
    """Returns `delta_rule.read`, computed natively. Padding costs nothing, and gives zeros."""
    live, (heads, key_dim, value_dim) = jnp.diagonal(visible, axis1=1, axis2=2), state.shape[2:]
    key_heads = (tail.shape[-1] - heads * value_dim) // (2 * key_dim)
    shapes = (heads * value_dim,), (key_heads, key_dim), (heads, value_dim), (heads,)
    call = kernel("delta_read", variant, [floats(*live.shape, *shape) for shape in shapes])
    paths, scalars = (parents_of(visible), live), (jnp.int32(layer), jnp.float32(epsilon))
    outputs, *factors = call(*tokens, *constants, *paths, state, tail, *scalars)
    return outputs, Factors(*factors)


def advance(
    state: State,
    factors: Factors,
    path: Int[Array, "batch depth"],
    count: Int[Array, " batch"],
    *,
    variant: Variant,
) -> State:
    """Returns `delta_rule.advance`, computed in place. A row whose count is 0 is not touched."""
    call = kernel("delta_advance", variant, floats(*state.shape), input_output_aliases={0: 0})
    return call(state, *factors, path.astype(jnp.int32), count.astype(jnp.int32))
