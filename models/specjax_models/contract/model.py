"""What the round asks of a model."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar, cast, runtime_checkable

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax_models.contract.card import Card
from specjax_models.devices.backends import Backend

#: Hidden states by layer. Layer i has the state that enters it, and `LAST` the final features.
States = dict[int, Float[Array, "batch width features"]]
LAST = -1

_Reader = TypeVar("_Reader")


def visibility(
    query_positions: Int[Array, "*batch queries"],
    key_positions: Int[Array, "*batch keys"],
    *,
    query_requests: Int[Array, "*batch queries"] | None = None,
    key_requests: Int[Array, "*batch keys"] | None = None,
) -> Bool[Array, "*batch queries keys"]:
    """A query reads the keys of its own request, up to its own absolute position.

    With several requests the mask is block-diagonal, and each one's positions may start at 0.
    """

    def pairs(queries: Array, keys: Array) -> tuple[Array, Array]:
        return jnp.asarray(queries)[..., :, None], jnp.asarray(keys)[..., None, :]

    causal = jnp.greater_equal(*pairs(query_positions, key_positions))
    if query_requests is None and key_requests is None:
        return causal
    if query_requests is None or key_requests is None:
        raise ValueError("give both query_requests and key_requests, or neither")
    return causal & jnp.equal(*pairs(query_requests, key_requests))


class Block(struct.PyTreeNode):
    """Tokens that go through a model in one pass, after the committed part of each row's cache.

    Token `i` sits at position `cache.length + depth[i]` and takes slot `cache.length + i`. It
    sees the committed slots, and token `j` of the block where `visible[i, j]`. A token that does
    not see itself is padding: it is not stored, and its results mean nothing.

    `is_text` says that every token will be committed, as in a prefill. A model then need not keep
    one token's NaN from the tokens before it.
    """

    tokens: Int[Array, "batch width"]
    depth: Int[Array, "batch width"]
    visible: Bool[Array, "batch width width"]
    is_text: bool = struct.field(pytree_node=False, default=False, kw_only=True)

    @classmethod
    def chain(cls, tokens: Int[Array, "batch width"], count: Int[Array, " batch"]) -> Self:
        """The first `count` tokens of each row, one after another."""
        depth = lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
        return cls(tokens, depth, visibility(depth, depth) & (depth < count[:, None])[:, :, None])

    @classmethod
    def packed(cls, tokens: Int[Array, "batch width"], requests: Int[Array, "batch width"]) -> Self:
        """Several chains in each row, told apart by `requests`, in which -1 marks padding.

        Each chain continues the row's committed slots, so separate texts need an empty cache.
        """
        order = lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
        visible = visibility(order, order, query_requests=requests, key_requests=requests)
        depth = visible.sum(axis=-1, dtype=jnp.int32) - 1
        return cls(tokens, depth, visible & (requests >= 0)[:, :, None])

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
        """Each token's final features, and the cache with the block in its provisional slots.

        A model whose card gives `layers` also takes `layers=n`, and then runs only its first n.
        """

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


class Encoding(Model, Protocol):
    """A model whose card has a `decoder_start_id`. Its source takes the first slots of a row."""

    def encode(self, text: Int[Array, "batch capacity"], source: Int[Array, " batch"]) -> Cache:
        """A cache as large as `text`, in which `text[:source]` of each row is committed."""


class Inspectable(Model, Protocol):
    """What learned drafters ask of a target."""

    def embed(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows features"]:
        """The input embedding, if the card gives a `width`."""

    def tap(
        self, cache: Any, block: Block, wanted: Sequence[int]
    ) -> tuple[Float[Array, "batch width features"], States, Any]:
        """`extend` with the states that enter the `wanted` layers, if the card gives `layers`."""


def tap(
    model: Model, cache: Cache, block: Block, wanted: Sequence[int]
) -> tuple[Float[Array, "batch width features"], States, Cache]:
    """`extend`, with the `wanted` hidden states. Any model can give `LAST`."""
    if inner := [layer for layer in wanted if layer != LAST]:
        features, states, cache = cast(Inspectable, model).tap(cache, block, inner)
    else:
        (features, cache), states = model.extend(cache, block), {}
    return features, states | ({LAST: features} if LAST in wanted else {}), cache


def prefill(
    model: Model,
    text: Int[Array, "batch capacity"],
    end: Int[Array, " batch"],
    prompt_length: Int[Array, " batch"] | None = None,
) -> Cache:
    """A cache as large as `text` that holds `text[:end]` of each row. No logits are computed.

    An encoder-decoder encodes all but the last token of the prompt, by default `text[:end + 1]`.
    """
    source = end if prompt_length is None else jnp.minimum(prompt_length - 1, end)
    return catch_up(model, first_cache(model, text, source), text, end)


def first_cache(
    model: Model, text: Int[Array, "batch capacity"], source: Int[Array, " batch"]
) -> Cache:
    """A cache as large as `text`. It is empty, but for an encoder-decoder's `text[:source]`."""
    if not model.card.is_encoder_decoder:
        return model.empty_cache(*text.shape)
    return cast(Encoding, model).encode(text, source.astype(jnp.int32))


def catch_up(
    model: Model, cache: Cache, text: Int[Array, "batch capacity"], end: Int[Array, " batch"]
) -> Cache:
    """Commits each row's text from the cache's length up to `end`, in chunks."""
    return read_in_chunks(model, cache, text, end, (), lambda *_: None, None)[0]


def read_in_chunks(
    model: Model,
    cache: Cache,
    text: Int[Array, "batch capacity"],
    end: Int[Array, " batch"],
    wanted: Sequence[int],
    listen: Callable[[_Reader, Int[Array, " batch"], Int[Array, " batch"], States], _Reader],
    listener: _Reader,
) -> tuple[Cache, _Reader]:
    """`catch_up`, folding `listen` over each chunk's start, count and `wanted` hidden states."""
    width = min(model.backend.prefill_width, text.shape[1])

    def chunk(carry: tuple[Cache, _Reader]) -> tuple[Cache, _Reader]:
        cache, listener = carry
        start, stop = cache.length, jnp.minimum(cache.length + width, end)
        block = Block.window(text, start, end, width).replace(is_text=True)
        _, states, extended = tap(model, cache, block, wanted)
        return model.commit(extended, stop), listen(listener, start, stop - start, states)

    return lax.while_loop(lambda carry: jnp.any(carry[0].length < end), chunk, (cache, listener))
