"""What the round asks of a model."""

from typing import Any, Protocol, Self, runtime_checkable

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax_models.backends import Backend
from specjax_models.card import Card


class Block(struct.PyTreeNode):
    """Tokens that go through a model in one pass, after the committed part of each row's cache.

    Token `i` sits at position `cache.length + depth[i]` and takes slot `cache.length + i`. It
    sees the committed slots, and token `j` of the block where `visible[i, j]`. A token that does
    not see itself is padding: it is not stored, and its results mean nothing.
    """

    tokens: Int[Array, "batch width"]
    depth: Int[Array, "batch width"]
    visible: Bool[Array, "batch width width"]

    @classmethod
    def chain(cls, tokens: Int[Array, "batch width"], count: Int[Array, " batch"]) -> Self:
        """The first `count` tokens of each row, one after another."""
        depth = lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
        causal = depth[:, None, :] <= depth[:, :, None]
        return cls(tokens, depth, causal & (depth < count[:, None])[:, :, None])

    @classmethod
    def window(
        cls, text: Int[Array, "batch _"], start: Int[Array, " batch"], end: Array, width: int
    ) -> Self:
        """The chain `text[start:end]` of each row, cut or padded to `width`."""
        positions = start[:, None] + jnp.arange(width, dtype=jnp.int32)[None, :]
        return cls.chain(jnp.take_along_axis(text, positions, axis=1, mode="clip"), end - start)

    @property
    def live(self) -> Bool[Array, "batch width"]:
        return jnp.diagonal(self.visible, axis1=1, axis2=2)


class Cache(Protocol):
    """A pytree whose leaves all have the row as their first axis."""

    @property
    def length(self) -> Int[Array, " batch"]:
        """The number of committed slots. Whatever lies beyond is provisional or stale."""


@runtime_checkable
class Model(Protocol):
    """A causal language model as a pytree: its weights are leaves, and its methods are pure."""

    @property
    def card(self) -> Card: ...

    @property
    def backend(self) -> Backend: ...

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        """A cache of `capacity` slots a row. Padded with zeros, it must serve as a larger one."""

    def extend(self, cache: Any, block: Block) -> tuple[Float[Array, "batch width features"], Any]:
        """Each token's final features, and the cache with the block in its provisional slots."""

    def logits(
        self, features: Float[Array, "*rows features"], live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows vocab"]:
        """The next token's float32 logits. Rows that are not live may be skipped."""

    def commit(
        self, cache: Any, length: Int[Array, " batch"], path: Int[Array, "batch _"] | None = None
    ) -> Any:
        """Moves the committed length: forward over provisional slots, or back.

        `path` picks the provisional slots to keep, in order, where they are not the first ones.
        """


def prefill(model: Model, text: Int[Array, "batch capacity"], end: Int[Array, " batch"]) -> Cache:
    """A cache as large as `text` that holds `text[:end]` of each row. No logits are computed."""
    width = min(model.backend.prefill_width, text.shape[1])

    def chunk(cache: Cache) -> Cache:
        _, extended = model.extend(cache, Block.window(text, cache.length, end, width))
        return model.commit(extended, jnp.minimum(cache.length + width, end))

    return lax.while_loop(lambda c: jnp.any(c.length < end), chunk, model.empty_cache(*text.shape))
