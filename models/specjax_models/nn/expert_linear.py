"""This module defines `ExpertLinear`, the linear map that has a matrix for each expert."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import specjax_kernels
from specjax_models.devices.backends import Backend
from specjax_models.devices.mesh import MODEL
from specjax_models.devices.native import experts, ops
from specjax_models.nn.layers import Layer, Linear


class ExpertLinear(Linear):
    """An `ExpertLinear` is a `Linear` whose arrays have an axis of experts after that of layers.

    On a mesh, each expert is split as `cut` says. So every device does the same work, whichever
    experts are chosen. If the inputs are split, the caller must sum the result over the shards.
    """

    def __call__(
        self,
        x: Float[Array, "*rows #choices inputs"],
        chosen: Int[Array, "*rows choices"],
        layer: Layer = 0,
    ) -> Float[Array, "*rows choices outputs"]:
        """Returns the map of `x` by each `chosen` expert, in float32, and zeros where that is -1.

        `x` has a vector for each choice, or one for them all. No other expert is read.
        """
        if self.backend.native:
            ways = ExpertLinear._kernel, ExpertLinear._unpacked
            return ops.differentiable(*ways, self, x, chosen, layer)
        weight = self.weight.get_value()
        stack, place = (weight[layer][None], 0) if self.backend.unrolls_layers else (weight, layer)
        y = specjax_kernels.expert_matmul(
            x.reshape(-1, *x.shape[-2:]).astype(self.backend.operand_dtype(weight.dtype)),
            chosen.reshape(-1, chosen.shape[-1]),
            stack,
            layer=place,
            backend=self.backend.kernels.replace("mosaic-gpu", "triton"),
        ).reshape(*chosen.shape, -1)
        is_live = chosen[..., None] >= 0
        if self.scale is not None:
            y *= jnp.where(is_live, self.scale[layer][chosen], 0)
        if self.bias is not None:
            adds = jax.lax.axis_index(MODEL) == 0 if self.cut.column_shards > 1 else True
            y += jnp.where(is_live & adds, self.bias[layer][chosen], 0)
        return y

    def _kernel(self, x: Array, chosen: Array, layer: Layer) -> Array:
        """Applies the map with the native kernel."""
        assert self.backend.native
        scale, bias = (None if p is None else p.get_value() for p in (self.scale, self.bias))
        arrays = (self.weight.get_value(), scale, bias)
        return experts.matmul(
            x, chosen, *arrays, layer, outputs=self.outputs, variant=self.backend.native
        )

    def _unpacked(self, x: Array, chosen: Array, layer: Layer) -> Array:
        """Returns what the native kernel does, but in plain JAX, which can be differentiated."""
        return self.plain(Backend("cpu", "xla"))(x, chosen, layer)
