"""This module holds the layers of a pre-norm decoder, and leaves attention itself to the caller."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from specjax_models.nn.architecture import Architecture
from specjax_models.nn.layers import Layer, Norm, Weights, feed_forward

Features = Float[Array, "batch width features"]
Heads = Float[Array, "batch width heads dim"]
KVHeads = Float[Array, "batch width kv_heads dim"]
Live = Bool[Array, "batch width"]
Rotate = Callable[[Heads, Layer], Heads]


class Stack(nnx.Module):
    """A `Stack` holds the projections, norms and MLPs of all layers of a decoder.

    To run a layer, call `project`, attend with its result, and call `finish`. `inputs` is the width
    that `project` takes, if that is not the width of the residual stream.
    """

    def __init__(
        self, architecture: Architecture, weights: Weights, inputs: int | None = None
    ) -> None:
        self.architecture = a = architecture
        q_width, kv_width = a.heads * a.head_dim, a.kv_heads * a.head_dim
        self.qkv = weights.linear(
            "qkv", inputs or a.width, q_width, *[kv_width] * 2, bias=a.qkv_bias
        )
        self.query_norm = weights.norm("query_norm", a.head_dim) if a.head_norms else None
        self.key_norm = weights.norm("key_norm", a.head_dim) if a.head_norms else None
        self.out = weights.linear("out", q_width, a.width, bias=a.out_bias)
        self.out_norm = weights.norm("out_norm", a.width) if a.post_norms else None
        self.mlp_norm = weights.norm("mlp_norm", a.width)
        self.up = weights.linear("up", a.width, *a.up_widths, bias=a.mlp_bias)
        self.down = weights.linear("down", a.mlp_width, a.width, bias=a.mlp_bias)
        self.down_norm = weights.norm("down_norm", a.width) if a.post_norms else None

    def project(
        self, normed: Features, live: Live, rotate: Rotate, layer: Layer
    ) -> tuple[Heads, KVHeads, KVHeads]:
        """Returns one layer's scaled queries, keys and values, with rotary positions applied."""
        a = self.architecture
        parts = self.qkv.apart(self.qkv(normed, live, layer))
        queries, keys, values = (part.reshape(*live.shape, -1, a.head_dim) for part in parts)
        queries = rotate(_normed(self.query_norm, queries, layer), layer)
        queries *= jnp.array(a.query_scales, jnp.float32)[layer]
        return queries, rotate(_normed(self.key_norm, keys, layer), layer), values

    def finish(self, x: Features, mixed: Heads, live: Live, layer: Layer) -> Features:
        """Returns the residual stream `x` after adding one layer's attention output and MLP.

        `mixed` is the result of attention, before the output projection.
        """
        a = self.architecture
        update = self.out(mixed.reshape(*live.shape, -1), live, layer)
        x = x + _normed(self.out_norm, update, layer)
        update = feed_forward(
            self.up, a.activation, self.down, self.mlp_norm(x, layer), live, layer
        )
        return x + _normed(self.down_norm, update, layer)

    def rotation(self, positions: Int[Array, "batch width"]) -> Rotate:
        """Returns a function that applies a layer's rotary embedding at these positions.

        Dimension i is paired with i + dim / 2. Without rotary positions, the function is the
        identity.
        """
        if (by_layer := self.architecture.rotary_frequencies) is None:
            return lambda x, _: x
        kinds = list(dict.fromkeys(by_layer))
        frequencies = jnp.array(kinds, jnp.float32)[:, None, None, None, :]
        angles = positions[None, :, :, None, None] * frequencies
        cosines, sines = jnp.cos(angles), jnp.sin(angles)

        def rotate(x: Heads, layer: Layer) -> Heads:
            kind = jnp.array([*map(kinds.index, by_layer)])[layer] if len(kinds) > 1 else 0
            cos, sin, (first, second) = cosines[kind], sines[kind], jnp.split(x, 2, axis=-1)
            return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

        return rotate


def attend_densely(
    queries: Heads,
    keys: Float[Array, "batch keys kv_heads dim"],
    values: Float[Array, "batch keys kv_heads dim"],
    mask: Bool[Array, "width keys"],
) -> Heads:
    """Returns differentiable attention of scaled queries, under one mask for all rows."""
    return jax.nn.dot_product_attention(queries, keys, values, mask=mask[None, None], scale=1.0)


def _normed(norm: Norm | None, x: Array, layer: Layer) -> Array:
    return x if norm is None else norm(x, layer)
