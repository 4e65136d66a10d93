"""This package multiplies each token by the matrices of the experts that it has chosen."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Int

from specjax_kernels import backends
from specjax_kernels.experts import reference
from specjax_kernels.experts.tiles import Chosen, Inputs, Outputs, Stack

__all__ = ["expert_matmul"]


def expert_matmul(
    x: Inputs,
    chosen: Chosen,
    weights: Stack,
    *,
    layer: Int[Array, ""] | int = 0,
    backend: str = "xla",
) -> Outputs:
    """Returns `x[t, j] @ weights[layer, chosen[t, j]].T` for each token `t` and choice `j`.

    Only the chosen experts are read. The products take the dtype of `x`, and are summed in float32.
    The result can be differentiated on every back end, by a formula in plain JAX.

    Args:
        x: A vector for each choice, or one for all the choices of a token.
        chosen: Each token's experts, which must differ. A negative entry is padding: its result is
            zero, whatever `x` holds.
        weights: The experts' matrices, in a floating-point type or int8.
        layer: The layer of `weights` to use.
        backend: Any of `BACKENDS` but those of Mosaic GPU, which has no such kernel.
    """
    if "mosaic-gpu" in backend:
        raise ValueError(f"kernel back end {backend!r} has no expert_matmul; use pallas-triton")
    backends.parse(backend)
    multiply = backends.traced_once(_multiply, backend=backend)
    return multiply(x, chosen, weights, jnp.int32(layer))


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _multiply(
    x: Inputs, chosen: Chosen, weights: Stack, layer: Int[Array, ""], backend: str
) -> Outputs:
    kernel, interpret = backends.parse(backend)
    if kernel == "xla":
        y = reference.multiply(x, chosen, weights, layer)
    else:
        multiply = backends.kernel_module(__name__, kernel).multiply
        y = multiply(x, chosen, weights, layer, interpret=interpret)
    return jnp.where(chosen[..., None] >= 0, y, 0)


@functools.partial(_multiply.defjvp, symbolic_zeros=True)
def _multiply_jvp(backend: str, primals: Any, tangents: Any) -> tuple[Outputs, Outputs]:
    (x, chosen, weights, layer), (x_dot, _, weights_dot, _) = primals, tangents
    y = _multiply(x, chosen, weights, layer, backend)
    terms = [
        reference.multiply_at_once(left, chosen, right, layer)
        for left, right in [(x_dot, weights), (x, weights_dot)]
        if not isinstance(left, SymbolicZero) and not isinstance(right, SymbolicZero)
    ]
    return y, sum(terms, jnp.zeros_like(y))
