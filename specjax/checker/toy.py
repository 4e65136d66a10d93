"""A language model small enough to enumerate, and as unforgiving as a real one.

Its logits are a row of a table, chosen by a hash of every (token, position) that a query sees. A
wrong mask, position or cache slot therefore gives an unrelated distribution.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax_models import Block, Card
from specjax_models.contract.model import States
from specjax_models.devices.backends import Backend, choose
from specjax_models.text.sources import from_definition
from specjax_models.text.tokenizer import Tokenizer

ROWS = 64
LAYERS = 128  # it has none, but any exit before this one gives another row half of the time
WIDTH = 8  # its features are the bits of the row, as signs


class ToyCache(struct.PyTreeNode):
    """Slots past the length are zero, so that equal texts have equal caches."""

    keys: UInt32[Array, "batch capacity"]
    length: Int[Array, " batch"]


class Toy(struct.PyTreeNode):
    """An `sj.Model`. Its last token is the EOS."""

    table: Float[np.ndarray, "rows vocab"]
    card: Card = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)

    def empty_cache(self, batch: int, capacity: int) -> ToyCache:
        return ToyCache(jnp.zeros((batch, capacity), jnp.uint32), jnp.zeros(batch, jnp.int32))

    def extend(
        self, cache: ToyCache, block: Block, *, layers: int = LAYERS
    ) -> tuple[Float[Array, "batch width features"], ToyCache]:
        new = _key(block.tokens, cache.length[:, None] + block.depth)
        past = jnp.where(_committed(cache), cache.keys, 0).sum(axis=1, dtype=jnp.uint32)
        seen = jnp.where(block.visible, new[:, None, :], 0).sum(axis=2, dtype=jnp.uint32)
        row = _scramble(past[:, None] + seen) % ROWS
        row -= (layers < LAYERS) * (row % 2)
        return _signs(row), _write(cache, jnp.where(block.live, new, 0))

    def tap(
        self, cache: ToyCache, block: Block, wanted: Sequence[int]
    ) -> tuple[Float[Array, "batch width features"], States, ToyCache]:
        features, cache = self.extend(cache, block)
        return features, {layer: jnp.roll(features, layer, axis=2) for layer in wanted}, cache

    def embed(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows features"]:
        return _signs(tokens)

    def logits(
        self, features: Float[Array, "*rows features"], live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows vocab"]:
        row = ((features > 0) << _bits(features.shape)).sum(axis=-1)
        return jnp.asarray(self.table)[row % ROWS]

    def commit(
        self,
        cache: ToyCache,
        length: Int[Array, " batch"],
        path: Int[Array, "batch _"] | None = None,
    ) -> ToyCache:
        if path is not None:
            slots = cache.length[:, None] + path
            cache = _write(cache, jnp.take_along_axis(cache.keys, slots, axis=1, mode="clip"))
        cache = cache.replace(length=length.astype(jnp.int32))
        return cache.replace(keys=jnp.where(_committed(cache), cache.keys, 0))

    def after(self, text: Sequence[int]) -> Float[np.ndarray, " vocab"]:
        """The next token's logits in NumPy, without a cache or a mask."""
        return self.table[_row(text)]


def toy_pair(
    rng: np.random.Generator, vocab_size: int, prompt: Sequence[int], room: int, *, zeros: bool
) -> tuple[Toy, Toy]:
    """A target and a draft whose rows include p = q, tied maxima and, with `zeros`, p or q of 0."""
    p = rng.normal(size=(ROWS, vocab_size)) * max(1, np.log(vocab_size) / 2)
    p[:, -1] -= 0.5  # so that most texts outlast a round
    q = p + rng.normal(size=p.shape)
    q[0::8] = p[0::8]
    p[1::8, :2] = p[1::8].max(axis=1, keepdims=True)
    if zeros:
        for table, first in (p, 2), (q, 3):
            rows = np.arange(first, ROWS, 8)
            table[rows, rng.integers(vocab_size, size=len(rows))] = -np.inf
        p[4, 0::2] = q[4, 1::2] = -np.inf  # disjoint supports
    # Sampling sees most of the first token, so there rejection is common and the residual is wide.
    p[_row(prompt)] = -1.6 * np.arange(vocab_size) / vocab_size
    q[_row(prompt)] = np.roll(p[_row(prompt)], vocab_size // 2)

    card = toy_card(vocab_size, max(32, len(prompt) + room))
    backend = choose("xla" if jax.default_backend() == "cpu" else "auto")
    return Toy(p, card, backend), Toy(q, card, backend)


def toy_card(vocab_size: int, context_length: int = 32) -> Card:
    """Its tokens spell "a", "b", "c" and so on."""
    name, eos_ids = f"{vocab_size}-token toy", (vocab_size - 1,)
    tokenizer = _tokenizer(tuple(_letters(vocab_size)))
    return Card(name, vocab_size, context_length, eos_ids, tokenizer, layers=LAYERS, width=WIDTH)


def foreign(toy: Toy) -> Toy:
    """With another tokenizer: other ids, a token of two letters, and none for the last letter."""
    *letters, _ = _letters(toy.card.vocab_size)
    tokenizer = _tokenizer((letters[0] + letters[-1], *reversed(letters)))
    return toy.replace(card=dataclasses.replace(toy.card, tokenizer=tokenizer, eos_ids=()))


def _signs(numbers: Int[Array, "*rows"]) -> Float[Array, "*rows features"]:
    bits = numbers.astype(jnp.int32)[..., None] >> _bits((*numbers.shape, WIDTH))
    return (2 * (bits & 1) - 1).astype(jnp.float32)


def _bits(shape: tuple[int, ...]) -> Int[Array, "*rows features"]:
    return jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)


def _committed(cache: ToyCache) -> Bool[Array, "batch capacity"]:
    return jnp.arange(cache.keys.shape[1])[None, :] < cache.length[:, None]


def _write(cache: ToyCache, keys: UInt32[Array, "batch width"]) -> ToyCache:
    slots = cache.length[:, None] + jnp.arange(keys.shape[1])[None, :]
    rows = jnp.arange(len(keys))[:, None]
    return cache.replace(keys=cache.keys.at[rows, slots].set(keys, mode="drop"))


def _row(text: Sequence[int]) -> int:
    keys = _key(np.array(text), np.arange(len(text)))
    return int(_scramble(keys.sum(dtype=np.uint32, keepdims=True))[0] % ROWS)


def _key(tokens: Any, positions: Any) -> Any:
    return _scramble((tokens + (positions + 1) * 2**16).astype("uint32"))


def _scramble(x: Any) -> Any:
    """A permutation of 32-bit words, for NumPy and JAX alike."""
    for factor in 0x2C1B3C6D, 0x297A2D39:
        x = (x ^ (x >> 15)) * factor
    return x ^ (x >> 15)


def _letters(count: int) -> list[str]:
    return [chr(ord("a") + token) for token in range(count)]


@functools.cache
def _tokenizer(pieces: tuple[str, ...]) -> Tokenizer:
    merges = [list(piece) for piece in pieces if len(piece) == 2]
    model = {"type": "BPE", "vocab": {p: i for i, p in enumerate(pieces)}, "merges": merges}
    return from_definition({"version": "1.0", "model": model, "decoder": {"type": "Fuse"}})
