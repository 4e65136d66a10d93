"""One pre-norm decoder, configured into each family of checkpoints."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax_models.backends import Backend
from specjax_models.cache import KVCache
from specjax_models.card import Card
from specjax_models.contract import Block
from specjax_models.layers import Linear, Norm

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab_size: int
    context_length: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    activation: str
    gated_mlp: bool
    norm_epsilon: float
    layer_norm: bool  # otherwise RMS norm
    attention_bias: bool
    mlp_bias: bool
    query_scales: tuple[float, ...]  # one per layer
    rotary_frequencies: tuple[float, ...] | None  # otherwise learned positions
    tied_head: bool


class Weights(Protocol):
    """Supplies a transformer's parts by role, as they are asked for."""

    def linear(self, role: str, inputs: int, *outputs: int, bias: bool = False) -> Linear:
        """One map whose outputs are those of several matrices side by side."""

    def norm(self, role: str) -> Norm: ...

    def has_own_head(self) -> bool: ...


class Transformer(nnx.Module):
    """Implements `specjax_models.Model`. The residual stream is float32 on every device."""

    def __init__(
        self, architecture: Architecture, weights: Weights, *, card: Card, backend: Backend
    ) -> None:
        self.architecture = a = architecture
        self.card = card
        self.backend = backend
        q_width, kv_width = a.heads * a.head_dim, a.kv_heads * a.head_dim
        mlp_widths = (a.mlp_width,) * (2 if a.gated_mlp else 1)

        self.embedding = weights.linear("embedding", a.width, a.vocab_size)
        self.positions = (
            None if a.rotary_frequencies else weights.linear("positions", a.width, a.context_length)
        )
        self.attention_norm = weights.norm("attention_norm")
        self.qkv = weights.linear("qkv", a.width, q_width, *[kv_width] * 2, bias=a.attention_bias)
        self.out = weights.linear("out", q_width, a.width, bias=a.attention_bias)
        self.mlp_norm = weights.norm("mlp_norm")
        self.up = weights.linear("up", a.width, *mlp_widths, bias=a.mlp_bias)
        self.down = weights.linear("down", a.mlp_width, a.width, bias=a.mlp_bias)
        self.final_norm = weights.norm("final_norm")
        self.head = (
            weights.linear("head", a.width, a.vocab_size) if weights.has_own_head() else None
        )

    def empty_cache(self, batch: int, capacity: int) -> KVCache:
        a = self.architecture
        shape = (batch, a.layers, a.kv_heads, capacity, a.head_dim)
        dtype = self.backend.operand_dtype(self.qkv.weight.dtype)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(batch, "int32"))

    def extend(
        self, cache: KVCache, block: Block
    ) -> tuple[Float[Array, "batch width features"], KVCache]:
        positions = cache.length[:, None] + block.depth
        x = self.embedding.lookup(block.tokens)
        if self.positions is not None:
            x = x + self.positions.lookup(positions)
        rotate = _rotation(positions, self.architecture.rotary_frequencies)

        def layer(index: Int[Array, ""], carry: tuple[Array, KVCache]) -> tuple[Array, KVCache]:
            x, cache = carry
            update, cache = self._attend(self.attention_norm(x, index), block, cache, rotate, index)
            x = x + update
            return x + self._mlp(self.mlp_norm(x, index), block.live, index), cache

        x, cache = lax.fori_loop(0, self.architecture.layers, layer, (x, cache))
        return self.final_norm(x), cache

    def logits(
        self, features: Float[Array, "*rows features"], live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows vocab"]:
        return (self.embedding if self.head is None else self.head)(features, live)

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
        rotate: Callable[[Array], Array],
        layer: Int[Array, ""],
    ) -> tuple[Float[Array, "batch width features"], KVCache]:
        a = self.architecture
        heads = self.qkv(x, block.live, layer).reshape(*x.shape[:2], -1, a.head_dim)
        queries, keys, values = jnp.split(heads, [a.heads, a.heads + a.kv_heads], axis=2)
        queries = rotate(queries) * jnp.array(a.query_scales, jnp.float32)[layer]
        cache = cache.write(layer, block, rotate(keys), values)
        mixed = self.backend.attend(
            queries, cache.keys, cache.values, cache.length, block.visible, layer
        )
        return self.out(mixed.reshape(*x.shape[:2], -1), block.live, layer), cache

    def _mlp(
        self, x: Float[Array, "*rows features"], live: Bool[Array, "*rows"], layer: Int[Array, ""]
    ) -> Float[Array, "*rows features"]:
        a = self.architecture
        up = self.up(x, live, layer)
        hidden = ACTIVATIONS[a.activation](up[..., : a.mlp_width])
        if a.gated_mlp:
            hidden = hidden * up[..., a.mlp_width :]
        return self.down(hidden, live, layer)


def _rotation(
    positions: Int[Array, "batch width"], frequencies: tuple[float, ...] | None
) -> Callable[[Float[Array, "batch width heads dim"]], Float[Array, "batch width heads dim"]]:
    """The rotary embedding at these positions. Dimension i pairs with i + dim / 2."""
    if frequencies is None:
        return lambda x: x
    angles = positions[:, :, None, None] * jnp.array(frequencies, jnp.float32)[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(x: Array) -> Array:
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    return rotate
