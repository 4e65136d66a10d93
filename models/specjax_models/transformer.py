"""This module defines `Transformer`, the one decoder-only model that serves every such family."""

import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from specjax_models.contract.card import Card
from specjax_models.contract.model import Block, States
from specjax_models.contract.versions import UNVERSIONED, Versioned
from specjax_models.devices.backends import Backend
from specjax_models.nn.architecture import Architecture
from specjax_models.nn.decoder_layer import Features, Stack, attend_densely
from specjax_models.nn.kv_cache import KVCache
from specjax_models.nn.layers import Linear, Weights
from specjax_models.nn.per_device import per_device, pinned

_Carry = tuple[Features, States, KVCache]


class CheckpointModel(Versioned):
    """A `CheckpointModel` has the methods that `Transformer` and `EncoderDecoder` share."""

    architecture: Architecture
    backend: Backend
    embedding: Linear
    head: Linear | None

    @property
    def mesh(self) -> Mesh | None:
        """Returns the mesh that the model was loaded onto, with its axes made Auto, or None."""
        return self.backend.placement.mesh

    @per_device
    def logits(
        self, features: Float[Array, "*rows features"], live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows vocab"]:
        """Returns the next token's float32 logits. Rows that are not `live` may be skipped."""
        logits = (self.embedding if self.head is None else self.head).whole(features, live)
        cap = self.architecture.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    @per_device
    def commit(
        self,
        cache: KVCache,
        length: Int[Array, " batch"],
        path: Int[Array, "batch _"] | None = None,
    ) -> KVCache:
        """Returns the cache with `length` committed slots, as `Model.commit` describes."""
        return (cache if path is None else cache.compact(path)).replace(length=length)


class Transformer(Stack, CheckpointModel):
    """A `Transformer` is a pre-norm, decoder-only `Model`, configured by an `Architecture`.

    Its residual stream is float32 on every device.
    """

    def __init__(
        self, architecture: Architecture, weights: Weights, *, card: Card, backend: Backend
    ) -> None:
        a, self.card, self.backend, self.stamp = architecture, card, backend, nnx.data(UNVERSIONED)
        self.embedding = weights.linear("embedding", a.width, a.vocab_size)
        self.positions = (
            None if a.rotary_frequencies else weights.linear("positions", a.width, a.context_length)
        )
        self.attention_norm = weights.norm("attention_norm", a.width)
        super().__init__(a, weights)
        self.final_norm = weights.norm("final_norm", a.width)
        self.head = (
            weights.linear("head", a.width, a.vocab_size) if weights.has_own_head() else None
        )

    def empty_cache(self, batch: int, capacity: int) -> KVCache:
        """Returns an empty K/V cache of `batch` rows with `capacity` slots each."""
        a, shards = self.architecture, self.qkv.cut.row_shards
        shape = (batch, a.layers, a.kv_heads, capacity, a.head_dim)
        dtype = self.backend.operand_dtype(self.qkv.weight.dtype)
        return pinned(KVCache.empty(shape, dtype, shards), self.backend.placement)

    @per_device
    def embed(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows features"]:
        """Returns the tokens' input embeddings, without any embedding of their positions."""
        return self.embedding.lookup(tokens) * self.architecture.embedding_scale

    def extend(
        self, cache: KVCache, block: Block, *, layers: int | None = None
    ) -> tuple[Features, KVCache]:
        """Runs a block through the model, and returns its final features and the new cache.

        The block is written to the cache's provisional slots. With `layers`, only so many layers
        run.
        """
        features, _, cache = self.tap(cache, block, (), layers=layers)
        return features, cache

    @per_device
    def tap(
        self, cache: KVCache, block: Block, wanted: Sequence[int], *, layers: int | None = None
    ) -> _Carry:
        """Runs `extend`, and returns the features, the `wanted` layers' inputs and the cache."""
        positions = cache.length[:, None] + block.depth
        x, rotate = self._inputs(block.tokens, positions), self.rotation(positions)

        def layer(window: int | None, index: Int[Array, ""], carry: _Carry) -> _Carry:
            x, states, cache = carry
            states = {i: jnp.where(index == i, x, kept) for i, kept in states.items()}
            heads = self.project(self.attention_norm(x, index), block.live, rotate, index)
            mixed, cache = cache.attend(self.backend, block, index, window, *heads)
            return self.finish(x, mixed, block.live, index), states, cache

        carry, start = (x, dict.fromkeys(wanted, x), cache), 0
        for window, run in itertools.groupby(self.architecture.sliding_windows[:layers]):
            stop = start + len(list(run))
            carry, start = lax.fori_loop(start, stop, functools.partial(layer, window), carry), stop
        x, states, cache = carry
        return self.final_norm(x), states, cache

    @per_device
    def forward(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch length vocab"]:
        """Returns the logits after every token, from one pass without a cache, as in training."""
        a, positions = self.architecture, jnp.arange(tokens.shape[1])[None, :]
        live, back = jnp.ones(tokens.shape, bool), positions.T - positions
        x, rotate = self._inputs(tokens, positions), self.rotation(positions)
        for index in range(a.layers):
            mask = (back >= 0) & (back < (a.windows[index] if a.windows else tokens.shape[1]))
            heads = self.project(self.attention_norm(x, index), live, rotate, index)
            x = self.finish(x, attend_densely(*heads, mask), live, index)
        return self.logits(self.final_norm(x), live)

    def _inputs(self, tokens: Int[Array, "batch width"], positions: Array) -> Features:
        """Returns the first layer's input: the token embeddings plus any learned positions."""
        x = self.embed(tokens)
        return x if self.positions is None else x + self.positions.lookup(positions)
