"""A small recurrent language model, whose cache has no slot for each token and cannot rewind.

Each token multiplies the state by its decay and adds its input. `extend` only keeps those factors,
and `commit` applies the ones on the accepted path.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import struct

from specjax.checker.toy import toy_card
from specjax_models import BaseCache, Contents
from specjax_models.devices.backends import choose

VOCAB, SIZE, WIDEST = 12, 8, 64


class RecurrentCache(BaseCache):
    state: jnp.ndarray  # [batch, SIZE], after the committed tokens
    factors: jnp.ndarray  # [batch, WIDEST, 2, SIZE]: each provisional token's log decay and input
    length: jnp.ndarray

    rewinds = False

    def widest_block(self):
        return WIDEST

    def contents(self):
        return Contents(covered=("factors",))


def after(state, factors, on_path):
    """Returns the [batch, n, SIZE] states after the tokens in each of n masks, taken in order."""
    decays, inputs = (jnp.where(on_path[..., None], factors[:, None, :, i], 0) for i in range(2))
    total = decays.sum(axis=2)
    later = total[:, :, None] - decays.cumsum(axis=2)
    return jnp.exp(total) * state[:, None] + (jnp.exp(later) * inputs).sum(axis=2)


class Recurrent(struct.PyTreeNode):
    """The first of its two "layers" is half of the state, so that it can exit early."""

    factors: np.ndarray
    head: np.ndarray
    card = dataclasses.replace(toy_card(VOCAB, 600), eos_ids=(), layers=2, width=None)
    backend = choose("xla")

    @classmethod
    def random(cls, noise=0.0):
        rng = np.random.default_rng(0)
        decays, inputs = -rng.uniform(0.02, 0.6, (VOCAB, SIZE)), rng.normal(size=(VOCAB, SIZE))
        head = rng.normal(size=(SIZE, VOCAB)) + noise * rng.normal(size=(SIZE, VOCAB))
        return cls(np.stack([decays, inputs], axis=1).astype("f4"), head.astype("f4"))

    def empty_cache(self, batch, capacity):
        state, factors = (jnp.zeros((batch, *n, SIZE), "f4") for n in ((), (WIDEST, 2)))
        return RecurrentCache(state, factors, jnp.zeros(batch, jnp.int32))

    def extend(self, cache, block, *, layers=2):
        new = jnp.asarray(self.factors)[block.tokens]
        features = after(cache.state, new, block.visible).at[:, :, layers * SIZE // 2 :].set(0)
        return features, cache.replace(factors=cache.factors.at[:, : new.shape[1]].set(new))

    def logits(self, features, live):
        return 2 * jnp.sin(features @ self.head)

    def commit(self, cache, length, path=None):
        factors = cache.factors
        if path is not None:
            factors = jnp.take_along_axis(factors, path[:, :, None, None], axis=1)
        kept = jnp.arange(factors.shape[1])[None, :] < (length - cache.length)[:, None]
        state = after(cache.state, factors, kept[:, None])[:, 0]
        return cache.replace(state=jnp.where(length[:, None] > 0, state, 0), length=length)

    def greedy(self, prompt, count, layers=2):
        """Returns a greedy continuation, computed one token at a time in NumPy."""
        text, state = list(prompt), np.zeros(SIZE)
        for position in range(len(prompt) + count - 1):
            decay, new = self.factors[text[position]]
            state = np.exp(decay) * state + new
            if position == len(text) - 1:
                shown = state * (np.arange(SIZE) < layers * SIZE // 2)
                text.append(int(np.sin(shown @ self.head).argmax()))
        return text[len(prompt) :]
