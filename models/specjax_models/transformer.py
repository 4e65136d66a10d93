"""One pre-norm decoder, configured into each family of checkpoints."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax_models.architecture import Architecture, Weights
from specjax_models.backends import Backend
from specjax_models.cache import KVCache
from specjax_models.card import Card
from specjax_models.contract import Block
from specjax_models.layers import Layer, Norm, activate

Heads = Float[Array, "batch width heads dim"]


class Transformer(nnx.Module):
    """Implements `specjax_models.Model`. The residual stream is float32 on every device."""

    def __init__(
        self, architecture: Architecture, weights: Weights, *, card: Card, backend: Backend
    ) -> None:
        self.architecture = a = architecture
        self.card = card
        self.backend = backend
        q_width, kv_width = a.heads * a.head_dim, a.kv_heads * a.head_dim

        self.embedding = weights.linear("embedding", a.width, a.vocab_size)
        self.positions = (
            None if a.rotary_frequencies else weights.linear("positions", a.width, a.context_length)
        )
        self.attention_norm = weights.norm("attention_norm", a.width)
        self.qkv = weights.linear("qkv", a.width, q_width, *[kv_width] * 2, bias=a.qkv_bias)
        self.query_norm = weights.norm("query_norm", a.head_dim) if a.head_norms else None
        self.key_norm = weights.norm("key_norm", a.head_dim) if a.head_norms else None
        self.out = weights.linear("out", q_width, a.width, bias=a.out_bias)
        self.out_norm = weights.norm("out_norm", a.width) if a.post_norms else None
        self.mlp_norm = weights.norm("mlp_norm", a.width)
        self.up = weights.linear("up", a.width, *a.up_widths, bias=a.mlp_bias)
        self.down = weights.linear("down", a.mlp_width, a.width, bias=a.mlp_bias)
        self.down_norm = weights.norm("down_norm", a.width) if a.post_norms else None
        self.final_norm = weights.norm("final_norm", a.width)
        self.head = (
            weights.linear("head", a.width, a.vocab_size) if weights.has_own_head() else None
        )

    def empty_cache(self, batch: int, capacity: int) -> KVCache:
        a = self.architecture
        shape = (batch, a.layers, a.kv_heads, capacity, a.head_dim)
        return KVCache.empty(shape, self.backend.operand_dtype(self.qkv.weight.dtype))

    def extend(
        self, cache: KVCache, block: Block, *, layers: int | None = None
    ) -> tuple[Float[Array, "batch width features"], KVCache]:
        positions = cache.length[:, None] + block.depth
        x = self.embedding.lookup(block.tokens) * self.architecture.embedding_scale
        if self.positions is not None:
            x = x + self.positions.lookup(positions)
        rotate = _rotation(positions, self.architecture.rotary_frequencies)

        def layer(index: Int[Array, ""], carry: tuple[Array, KVCache]) -> tuple[Array, KVCache]:
            x, cache = carry
            update, cache = self._attend(self.attention_norm(x, index), block, cache, rotate, index)
            x = x + _normed(self.out_norm, update, index)
            update = self._mlp(self.mlp_norm(x, index), block.live, index)
            return x + _normed(self.down_norm, update, index), cache

        x, cache = lax.fori_loop(0, layers or self.architecture.layers, layer, (x, cache))
        return self.final_norm(x), cache

    def logits(
        self, features: Float[Array, "*rows features"], live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows vocab"]:
        logits = (self.embedding if self.head is None else self.head)(features, live)
        cap = self.architecture.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def commit(
        self,
        cache: KVCache,
        length: Int[Array, " batch"],
        path: Int[Array, "batch _"] | None = None,
    ) -> KVCache:
        return (cache if path is None else cache.compact(path)).replace(length=length)

    def _attend(
        self,
        x: Float[Array, "batch width features"],
        block: Block,
        cache: KVCache,
        rotate: Callable[[Heads, Layer], Heads],
        layer: Int[Array, ""],
    ) -> tuple[Float[Array, "batch width features"], KVCache]:
        a = self.architecture
        heads = self.qkv(x, block.live, layer).reshape(*x.shape[:2], -1, a.head_dim)
        queries, keys, values = jnp.split(heads, [a.heads, a.heads + a.kv_heads], axis=2)
        queries = rotate(_normed(self.query_norm, queries, layer), layer)
        queries *= jnp.array(a.query_scales, jnp.float32)[layer]
        cache = cache.write(
            layer, block, rotate(_normed(self.key_norm, keys, layer), layer), values
        )
        visible, starts = block.visible, None
        if a.windows:  # by position: in a tree, neighbouring slots need not be neighbouring tokens
            earliest = block.depth - jnp.array(a.windows, jnp.int32)[layer] + 1
            visible &= block.depth[:, None, :] >= earliest[:, :, None]
            starts = cache.length[:, None] + earliest
        mixed = self.backend.attend(
            queries, cache.keys, cache.values, cache.length, visible, layer, starts=starts
        )
        return self.out(mixed.reshape(*x.shape[:2], -1), block.live, layer), cache

    def _mlp(
        self, x: Float[Array, "*rows features"], live: Bool[Array, "*rows"], layer: Int[Array, ""]
    ) -> Float[Array, "*rows features"]:
        a = self.architecture
        return self.down(activate(self.up(x, live, layer), a.activation, a.mlp_width), live, layer)


def _normed(norm: Norm | None, x: Array, layer: Layer) -> Array:
    return x if norm is None else norm(x, layer)


def _rotation(
    positions: Int[Array, "batch width"], by_layer: tuple[tuple[float, ...], ...] | None
) -> Callable[[Heads, Layer], Heads]:
    """The rotary embedding at these positions. Dimension i pairs with i + dim / 2."""
    if by_layer is None:
        return lambda x, _: x
    kinds = list(dict.fromkeys(by_layer))
    frequencies = jnp.array(kinds, jnp.float32)[:, None, None, None, :]
    angles = positions[None, :, :, None, None] * frequencies
    cosines, sines = jnp.cos(angles), jnp.sin(angles)

    def rotate(x: Heads, layer: Layer) -> Heads:
        kind = jnp.array([*map(kinds.index, by_layer)])[layer] if len(kinds) > 1 else 0
        cos, sin, (first, second) = cosines[kind], sines[kind], jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    return rotate
