"""This module defines `Attention`, the mixer of a transformer."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax_models.nn.kinds import Features, Live, Matrix, Parts, Scale, Shape, Site, normed
from specjax_models.nn.kv_cache import KVCache
from specjax_models.nn.layers import Layer
from specjax_models.nn.windowed_cache import KVStore

Heads = Float[Array, "batch width heads dim"]
KVHeads = Float[Array, "batch width kv_heads dim"]
#: The cosines and the sines of a pass's rotary angles, or None without rotary positions.
Rotation = tuple[Array, Array] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """An `Attention` is a `Mixer` with grouped queries, whose keys and values go to a `KVCache`.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of heads of the keys and the values.
        head_dim: The size of a head.
        query_scales: The factor on the queries, for each layer of the model. Layers that differ
            only in it are thus of one kind.
        rotary_frequencies: The radians per position of each pair of dimensions, or None.
        window: How many positions a token sees, its own included. None means all.
        head_norms: Whether each head of the queries and the keys is normalised.
        qkv_bias: Whether the first projection has a bias.
        out_bias: Whether the output projection has one.
        inputs: The width of its input, if that is not the width of the residual stream.
    """

    heads: int
    kv_heads: int
    head_dim: int
    query_scales: tuple[float, ...]
    rotary_frequencies: tuple[float, ...] | None = None
    window: int | None = None
    head_norms: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    inputs: int | None = None

    @property
    def store(self) -> KVStore:
        """Returns the shape of the keys and the values that it keeps."""
        return KVStore(self.kv_heads, self.head_dim)

    def parts(self, width: int) -> dict[str, Shape]:
        """Returns the shapes of "qkv", "out" and any norms of the heads."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        norms = ("query_norm", "key_norm") if self.head_norms else ()
        return {
            "qkv": Matrix(self.inputs or width, (queries, keys, keys), self.qkv_bias),
            **dict.fromkeys(norms, Scale(self.head_dim)),
            "out": Matrix(queries, (width,), self.out_bias),
        }

    def prepare(self, positions: Int[Array, "#batch width"]) -> Rotation:
        """Returns the rotation at these positions."""
        if self.rotary_frequencies is None:
            return None
        frequencies = jnp.array(self.rotary_frequencies, jnp.float32)[None, None, None, :]
        angles = positions[:, :, None, None] * frequencies
        return jnp.cos(angles), jnp.sin(angles)

    def __call__(
        self, parts: Parts, x: Features, site: Site, cache: KVCache | None
    ) -> tuple[Features, KVCache | None]:
        """Returns the projected output of attention, and the cache with this layer's new slots."""
        heads = self.project(parts, x, site.live, site.prepared, site.layer)
        if cache is None:
            back = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])[None, :]
            mixed = attend_densely(*heads, (back >= 0) & (back < (self.window or x.shape[1])))
        else:
            mixed, cache = cache.attend(site.backend, site.block, site.place, self.window, *heads)
        return self.output(parts, mixed, site.live), cache

    def project(
        self, parts: Parts, x: Features, live: Live, rotation: Rotation, layer: Layer
    ) -> tuple[Heads, KVHeads, KVHeads]:
        """Returns the scaled queries, the keys and the values, with rotary positions applied."""
        fused = parts["qkv"].module.apart(parts["qkv"](x, live))
        queries, keys, values = (part.reshape(*live.shape, -1, self.head_dim) for part in fused)
        queries = _rotated(normed(parts, "query_norm", queries), rotation)
        queries *= jnp.array(self.query_scales, jnp.float32)[layer]
        return queries, _rotated(normed(parts, "key_norm", keys), rotation), values

    def output(self, parts: Parts, mixed: Heads, live: Live) -> Features:
        """Returns the heads that attention gave, projected to the residual stream."""
        return parts["out"](mixed.reshape(*live.shape, -1), live)


def attend_densely(
    queries: Heads,
    keys: Float[Array, "batch keys kv_heads dim"],
    values: Float[Array, "batch keys kv_heads dim"],
    mask: Bool[Array, "width keys"],
) -> Heads:
    """Returns differentiable attention of scaled queries, under one mask for all rows."""
    return jax.nn.dot_product_attention(queries, keys, values, mask=mask[None, None], scale=1.0)


def _rotated(x: Heads, rotation: Rotation) -> Heads:
    """Returns the heads with rotary positions applied. Dimension i is paired with i + dim / 2."""
    if rotation is None:
        return x
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
