"""A one-layer Mamba as a user might write it: token by token, and as one parallel scan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import specjax as sj

VOCAB, WIDTH, STATE, TAPS = 12, 8, 4, 3
START = 0.5  # every entry of the state before any token


@functools.cache
def weights(noise=0.0):
    shapes = {"embed": (VOCAB, WIDTH), "taps": (TAPS, WIDTH), "dt": (WIDTH, WIDTH)}
    shapes |= {**dict.fromkeys("abc", (WIDTH, STATE)), "head": (WIDTH, VOCAB)}
    rng, other = np.random.default_rng(0), np.random.default_rng(99)
    drawn = {n: rng.normal(size=s) + noise * other.normal(size=s) for n, s in shapes.items()}
    return {name: jax.device_put(0.7 * x.astype(np.float32)) for name, x in drawn.items()}


def state(batch):
    return {
        "ssm": jnp.full((batch, WIDTH, STATE), START),
        "conv": jnp.zeros((batch, TAPS - 1, WIDTH)),
    }


def embed(params, tokens):
    return params["embed"][tokens]


def head(params, features):
    return features @ params["head"]


def step(params, state, token):
    window = jnp.concatenate([state["conv"], embed(params, token)[:, None]], axis=1)
    x = jnp.tanh(jnp.einsum("btd,td->bd", window, params["taps"]))
    dt = jax.nn.softplus(x @ params["dt"])[:, :, None] / 4
    added = dt * x[:, :, None] * (x @ params["b"])[:, None]
    state["ssm"] = jnp.exp(-dt * abs(params["a"])[None]) * state["ssm"] + added  # in place
    state["conv"] = window[:, 1:]
    return jnp.sin(jnp.einsum("bdn,bn->bd", state["ssm"], x @ params["c"])), state


def steps(params, state, tokens, live):
    """Its mask is a product, so that one token's NaN reaches all the others."""
    width = tokens.shape[1]
    inputs = jnp.concatenate([state["conv"], embed(params, tokens)], axis=1)
    x = jnp.tanh(sum(inputs[:, i : i + width] * params["taps"][None, None, i] for i in range(TAPS)))
    dt = (jax.nn.softplus(x @ params["dt"]) * live[:, :, None])[..., None] / 4
    decay = (-dt * abs(params["a"])[None, None]).cumsum(axis=1)
    between = jnp.exp(jnp.minimum(decay[:, :, None] - decay[:, None], 0))
    added = dt * x[..., None] * (x @ params["b"])[:, :, None]
    ssm = jnp.einsum("ts,btsdn,bsdn->btdn", jnp.tri(width), between, added)
    ssm += jnp.exp(decay) * state["ssm"][:, None]
    tail = live.sum(axis=1)[:, None, None] + jnp.arange(TAPS - 1)[None, :, None]
    after = {"ssm": ssm[:, -1], "conv": jnp.take_along_axis(inputs, tail, axis=1)}
    return jnp.sin(jnp.einsum("btdn,btn->btd", ssm, x @ params["c"])), after


def apply(params, tokens):
    return steps(params, state(len(tokens)), tokens, jnp.ones(tokens.shape, bool))[0]


def model(form, noise=0.0, *, params=None, **keywords):
    """Returns the model with `step` or with `steps`, which `form` names."""
    parts = {"state": state, form: {"step": step, "steps": steps}[form], "head": head}
    parts |= {"embed": embed, "vocab_size": VOCAB}
    return sj.from_function(apply, params or weights(noise), **parts | keywords)


def greedy(prompt, count, noise=0.0):
    """Returns a greedy continuation, from a float64 loop in NumPy."""
    w = {name: np.asarray(x, np.float64) for name, x in weights(noise).items()}
    text, ssm, window = list(prompt), np.full((WIDTH, STATE), START), np.zeros((TAPS, WIDTH))
    for position in range(len(prompt) + count - 1):
        window = np.vstack([window[1:], w["embed"][text[position]]])
        x = np.tanh((window * w["taps"]).sum(axis=0))
        dt = np.logaddexp(0, x @ w["dt"])[:, None] / 4
        ssm = np.exp(-dt * abs(w["a"])) * ssm + dt * np.outer(x, x @ w["b"])
        if position == len(text) - 1:
            text.append(int((np.sin(ssm @ (x @ w["c"])) @ w["head"]).argmax()))
    return text[len(prompt) :]
