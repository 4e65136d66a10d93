"""Activations, linear maps and norms. The parameters of all of a model's layers are one stack.

A model is then one loop over a layer index, which compiles once however deep the model is.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Shaped

from specjax_models.backends import Backend
from specjax_models.native import ops
from specjax_models.native.build import Variant

Layer = Int[Array, ""] | int

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class Linear(nnx.Module):
    """`x @ weight[layer].T * scale[layer] + bias[layer]`.

    The weight is [layers, outputs, inputs], or packed into panels for a native back end. Only
    int8 weights have a scale. `role` and `parts` are what it was asked for as, and is saved by.
    """

    def __init__(
        self,
        weight: Shaped[Array, "layers ..."],
        scale: Float[Array, "layers outputs"] | None,
        bias: Float[Array, "layers outputs"] | None,
        *,
        role: str,
        parts: tuple[int, ...],
        backend: Backend,
    ) -> None:
        self.weight = nnx.Param(weight)
        self.scale = None if scale is None else nnx.Param(scale)
        self.bias = None if bias is None else nnx.Param(bias)
        self.role, self.parts, self.outputs = role, parts, sum(parts)
        self.backend = backend

    def __call__(
        self, x: Float[Array, "*rows inputs"], live: Bool[Array, "*rows"], layer: Layer = 0
    ) -> Float[Array, "*rows outputs"]:
        weight = self.weight.get_value()
        if variant := self.backend.native:
            return _native(variant, self, x, live, layer)
        dtype = self.backend.operand_dtype(weight.dtype)
        y = jnp.einsum(
            "...i,oi->...o",
            x.astype(dtype),
            weight[layer].astype(dtype),
            precision="highest" if dtype == jnp.float32 else None,
            preferred_element_type=jnp.float32,
        )
        return _affine(y, self.scale, self.bias, layer)

    def plain(self, backend: Backend) -> "Linear":
        """The same map in plain float32, for a back end that is not native."""
        weight = self.weight.get_value()
        weight = ops.unpack(weight, self.outputs) if self.backend.native else weight
        weight = weight.astype(jnp.float32)
        weight = weight if self.scale is None else weight * self.scale.get_value()[..., None]
        bias = None if self.bias is None else self.bias.get_value()
        return Linear(weight, None, bias, role=self.role, parts=self.parts, backend=backend)

    def lookup(self, rows: Int[Array, "*shape"]) -> Float[Array, "*shape inputs"]:
        """Rows of the matrix, as an embedding. An id out of range reads the nearest row."""
        rows = jnp.clip(rows, 0, self.outputs - 1)
        weight, variant = self.weight.get_value(), self.backend.native
        x = ops.lookup(weight, rows, variant) if variant else weight[0, rows].astype(jnp.float32)
        return x if self.scale is None else x * self.scale[0, rows][..., None]


class Norm(nnx.Module):
    """RMS norm, or layer norm where it has a bias."""

    def __init__(
        self,
        scale: Float[Array, "layers width"],
        bias: Float[Array, "layers width"] | None,
        *,
        role: str,
        epsilon: float,
    ) -> None:
        self.scale = nnx.Param(scale)
        self.bias = None if bias is None else nnx.Param(bias)
        self.role, self.epsilon = role, epsilon

    def __call__(self, x: Float[Array, "*rows width"], layer: Layer = 0) -> Array:
        if self.bias is not None:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        return _affine(x, self.scale, self.bias, layer)


def activate(up: Float[Array, "*rows _"], name: str, width: int) -> Float[Array, "*rows width"]:
    """The hidden layer of an MLP. Where `up` is twice as wide, its first half gates the second."""
    hidden = ACTIVATIONS[name](up[..., :width])
    return hidden if up.shape[-1] == width else hidden * up[..., width:]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _native(variant: Variant, linear: Linear, x: Array, live: Array, layer: Layer) -> Array:
    arrays = (linear.weight, linear.scale, linear.bias)
    weight, scale, bias = (None if v is None else v.get_value() for v in arrays)
    assert weight is not None
    return ops.matmul(x, live, weight, scale, bias, layer, outputs=linear.outputs, variant=variant)


@_native.defjvp
def _native_jvp(variant: Variant, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The kernel has no derivative, so a drafter trains through the unpacked head."""
    *operands, live, layer = primals

    def plain(linear: Linear, x: Array) -> Array:
        return linear.plain(Backend("cpu", "xla"))(x, live, layer) * live[..., None]

    return _native(variant, *primals), jax.jvp(plain, operands, list(tangents[:2]))[1]


def _affine(x: Array, scale: nnx.Param | None, bias: nnx.Param | None, layer: Layer) -> Array:
    if scale is not None:
        x = x * jnp.broadcast_to(scale[layer], x.shape)
    if bias is not None:
        x = x + jnp.broadcast_to(bias[layer], x.shape)
    return x
