"""This module holds the drafters that fill in a block of mask tokens in one pass.

They are SpecDec (Xia et al., 2023) and DFlash (Chen et al., 2026). The block is the frontier, which
is the last token of the text, followed by the masks. It attends to the text's cache and to all of
itself, and each mask predicts the token at its own position.
"""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from specjax.core import Context, Hidden
from specjax.drafters.learned.base import Guess, Tokens
from specjax.drafters.learned.layers import (
    Attention,
    CachedAttention,
    DenseAttention,
    Fusion,
    empty_cache,
)
from specjax.drafters.learned.parallel import AtOnce
from specjax.drafters.learned.spec import Spec
from specjax_models import Block, Card, Model, States
from specjax_models.nn.decoder_layer import Stack
from specjax_models.nn.kinds import Features
from specjax_models.nn.kv_cache import KVCache
from specjax_models.nn.layers import Linear, Norm, Weights


class Masks(AtOnce):
    """`Masks` is the base of drafters that predict a block of masked tokens in one pass.

    Its state is the K/V cache of its layers. A subclass gives `remember`, which fills that cache.

    Attributes:
        stack: Its decoder layers.
        attention_norm: The norm before each layer's attention.
        final_norm: The norm before the head.
        mask: The embedding of a mask, or None if the config names a token to embed for it.
    """

    stack: Stack
    attention_norm: Norm
    final_norm: Norm
    mask: Linear | None

    @abc.abstractmethod
    def remember(self, target: Model, tokens: Tokens, states: States, attend: Attention) -> None:
        """Gives `attend` each layer's keys and values for these tokens of the text."""

    @classmethod
    def parts(cls, spec: Spec, weights: Weights) -> dict[str, Any]:
        """Returns the decoder layers, their norms and the embedding of a mask."""
        a, has_token = spec.architecture, "mask_token_id" in spec.config.fields
        return {
            "stack": Stack(a, weights),
            "attention_norm": weights.norm("attention_norm", a.width),
            "final_norm": weights.norm("final_norm", a.width),
            "mask": None if has_token else weights.linear("mask", a.width, 1),
        }

    def init(self, context: Context) -> KVCache:
        """Returns an empty cache. The prompts arrive afterwards, through `absorb`."""
        batch, capacity = context.tokens.shape
        return empty_cache(self.spec, batch, capacity + self.depth)

    def absorb(self, state: KVCache, context: Context, hidden: Hidden) -> KVCache:
        """Returns the cache with the tokens that the target has just read committed."""
        end = hidden.start + hidden.count
        block = Block.window(context.tokens, hidden.start, end, hidden.width)
        attend = CachedAttention(self.spec.backend, state, block)
        self.remember(context.target, block.tokens, hidden.states, attend)
        return attend.cache.commit(self.spec.backend, end)

    def ahead(self, state: KVCache, context: Context, live: Array) -> tuple[Array, KVCache]:
        """Runs one block after the text, and returns the logits of its masks and the cache."""
        x = self._embed_blocks(context.target, context.policy.history.last[:, None])
        chain = Block.chain(jnp.zeros(x.shape[:2], jnp.int32), live[:, 0] * x.shape[1])
        block = chain.replace(visible=chain.live[:, :, None] & chain.live[:, None, :])
        attend = CachedAttention(self.spec.backend, state, block)
        features = self.final_norm(self._layers(x, attend))[:, 1 : 1 + live.shape[1]]
        return self.own_logits(context.target, features, live), attend.cache

    def guesses(
        self, target: Model, tokens: Tokens, states: States, key: PRNGKeyArray | None
    ) -> list[Guess]:
        """Returns the logits of each depth, for blocks that start at many positions of the texts.

        In training those positions are random, and the blocks together are twice as long as a text.
        In evaluation a block starts at every position.
        """
        (batch, length), size = tokens.shape, self.depth + 1
        order = jnp.arange(length)
        text = DenseAttention(batch, order, order[None, :] <= order[:, None])
        self.remember(target, tokens, states, text)

        anchors = order
        if key is not None:
            anchors = jax.random.permutation(key, length)[: max(1, 2 * length // size)]
        own = jnp.repeat(anchors, size)[:, None]  # each query's anchor
        mask = jnp.concatenate([order[None, :] < own, own == own.T], axis=1)
        positions = own[:, 0] + jnp.tile(jnp.arange(size), len(anchors))
        blocks = DenseAttention(batch, positions, mask, text)
        x = self.final_norm(
            self._layers(self._embed_blocks(target, jnp.asarray(tokens)[:, anchors]), blocks)
        )
        x = x.reshape(batch, len(anchors), size, -1)[:, :, 1:]
        logits = self.own_logits(target, x, jnp.ones(x.shape[:3], bool))
        return [Guess(logits[:, :, i], anchors + i, self.decay**i) for i in range(self.depth)]

    def _embed_blocks(self, target: Model, firsts: Int[Array, "batch n"]) -> Features:
        """Returns the embeddings of each of `firsts` and its masks, one block after another."""
        token = self.spec.config.fields.get("mask_token_id", 0)
        ids = jnp.full((*firsts.shape, self.depth), token, jnp.int32)
        masks = self.embed(target, ids) if self.mask is None else self.mask.lookup(ids)
        x = jnp.concatenate([self.embed(target, firsts)[:, :, None], masks], axis=2)
        return x.reshape(len(x), -1, x.shape[-1])

    def _layers(self, x: Features, attend: Attention) -> Features:
        """Returns `x` after all the decoder layers."""
        rotate = self.stack.rotation(attend.positions)
        for layer in range(self.spec.architecture.layers):
            heads = self.stack.project(self.attention_norm(x, layer), attend.live, rotate, layer)
            x = self.stack.finish(x, attend(*heads, layer), attend.live, layer)
        return x


class SpecDec(Masks):
    """`SpecDec` fills in masks after reading the text with its own layers.

    It takes no hidden states from the target.
    """

    kind = "specdec"
    defaults: ClassVar = {"depth": 4, "layers": 2}
    decay = 1.0

    def remember(self, target: Model, tokens: Tokens, states: States, attend: Attention) -> None:
        """Runs its own layers on the tokens, which gives `attend` their keys and values."""
        self._layers(self.embed(target, tokens), attend)

    def reads(self, target: Card) -> tuple[int, ...]:
        """Returns no layers."""
        return ()


class DFlash(Masks):
    """`DFlash` fills in masks, attending to the target's hidden states of the text.

    Several of the target's layers are fused, and projected straight to the keys and values of each
    of its own layers.
    """

    kind = "dflash"
    defaults: ClassVar = {"depth": 4, "layers": 2, "reads": (), "fc_norm": True, "head_norms": True}

    fusion: Fusion
    hidden_norm: Norm

    @classmethod
    def parts(cls, spec: Spec, weights: Weights) -> dict[str, Any]:
        """Returns the parts of `Masks`, the fusion of the target's layers, and its norm."""
        norm = weights.norm("hidden_norm", spec.architecture.width)
        return super().parts(spec, weights) | {"fusion": Fusion(spec, weights), "hidden_norm": norm}

    def remember(self, target: Model, tokens: Tokens, states: States, attend: Attention) -> None:
        """Projects the target's fused states to each layer's keys and values, for `attend`."""
        fused = self.fusion([states[layer] for layer in self.reads(target.card)], attend.live)
        fused, rotate = self.hidden_norm(fused), self.stack.rotation(attend.positions)
        for layer in range(self.spec.architecture.layers):
            attend(*self.stack.project(fused, attend.live, rotate, layer), layer)
