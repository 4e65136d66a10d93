"""A one-layer transformer as a user might write it, and references that know only `apply`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import specjax as sj

VOCAB, WIDTH, HEADS, CONTEXT = 12, 16, 2, 32
PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6, 5]]


@functools.cache
def weights(seed=0, noise=0.0):
    shapes = {"embed": (VOCAB, WIDTH), "place": (CONTEXT, WIDTH), "head": (WIDTH, VOCAB)}
    shapes |= dict.fromkeys("qkv", (WIDTH, HEADS, WIDTH // HEADS))
    rng, other = np.random.default_rng(seed), np.random.default_rng(99)
    drawn = {n: rng.normal(size=s) + noise * other.normal(size=s) for n, s in shapes.items()}
    return {name: jax.device_put(0.5 * x.astype(np.float32)) for name, x in drawn.items()}


def embed(params, tokens):
    return jax.nn.one_hot(tokens, VOCAB) @ params["embed"]


def head(params, features):
    return features @ params["head"]


def project(params, tokens, positions):
    x = embed(params, tokens) + jnp.take(params["place"], positions, axis=0)  # NaN past the end
    q, k, v = (jnp.einsum("btd,dhe->bthe", x, params[name]) for name in "qkv")
    return x, q, k, v.swapaxes(1, 2)


def attend(x, q, k, v, mask):
    scores = jnp.where(mask[:, None], jnp.einsum("bthe,bshe->bhts", q, k) / 4, -jnp.inf)
    mixed = jnp.einsum("bhts,bhse->bthe", jax.nn.softmax(scores), v)
    return jnp.tanh(x + mixed.reshape(x.shape))


def features(params, tokens):
    length = tokens.shape[1]
    assert length <= CONTEXT
    return attend(*project(params, tokens, jnp.arange(length)[None]), jnp.tri(length)[None] > 0)


def apply(params, tokens):
    return head(params, features(params, tokens))


def cache(batch, capacity):
    size = WIDTH // HEADS
    shapes = {"k": (batch, capacity, HEADS, size), "v": (batch, HEADS, capacity, size)}
    return {name: jnp.zeros(shape) for name, shape in shapes.items()}


def extend(params, cache, tokens, slots):
    x, q, k, v = project(params, tokens, slots.positions)
    k, v = slots.write(cache["k"], k), slots.write(cache["v"], v, axis=2)
    return attend(x, q, k, v, slots.mask), {"k": k, "v": v}


SIZES = {"vocab_size": VOCAB, "context_length": CONTEXT}


def uncached(seed=0, noise=0.0, **keywords):
    return sj.from_function(apply, weights(seed, noise), **SIZES | keywords)


def cached(seed=0, noise=0.0, **keywords):
    parts = {"cache": cache, "extend": extend, "head": head, "embed": embed}
    return sj.from_function(features, weights(seed, noise), **SIZES | parts | keywords)


_jit = functools.cache(jax.jit)


def logits_after(text, params, apply=apply):
    """At every position of the text."""
    padded = np.array([[*text, *[0] * (CONTEXT - len(text))]], np.int32)
    return np.asarray(_jit(apply)(params, padded))[0, : len(text)]


def greedy(prompt, count, params, apply=apply):
    text = list(prompt)
    while len(text) < min(len(prompt) + count, CONTEXT):
        text.append(int(logits_after(text, params, apply)[-1].argmax()))
    return text[len(prompt) :]
