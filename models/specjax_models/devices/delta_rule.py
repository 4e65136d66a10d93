"""This module computes the gated delta rule (Yang et al., 2024) in plain JAX.

Each head has a matrix S as its state. A token with log-decay g, strength beta, key k, value v and
query q does

    S <- exp(g) S;   u = beta (v - S'k);   S <- S + k u';   o = S'q.

`read` gives the outputs of a whole block from the state before it, and never forms a later state.
It also gives each token's *factors* k, u and g, from which `advance` makes the state after any
path. Chains, trees and chunks of text differ only in their mask. Products are in full float32.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

State = Float[Array, "batch layers heads key_dim value_dim"]
Tail = Float[Array, "batch layers past channels"]
Visible = Bool[Array, "batch width width"]

#: With these counts, `advance` fills a row's state with zeros or with NaN.
EMPTY, LOST = -1, -2

_CHUNK = 64  # tokens of a text that are solved together
_UNROLLED = 32  # the longest path that `advance` applies in one elementwise pass
_LEAST_LOG_DECAY = -1e3  # its exponential is 0 already, and sums of it stay finite
_LARGEST_VALUE = 1e30  # a larger one could overflow in the solve

_product = functools.partial(jnp.einsum, precision="highest")


class Tokens(NamedTuple):
    """`Tokens` holds a block's projections, before any convolution or activation.

    The channels of `inputs` are the queries, the keys and the values. Neighbouring heads share a
    query and a key.
    """

    inputs: Float[Array, "batch width channels"]
    gates: Float[Array, "batch width outputs"]
    strengths: Float[Array, "batch width heads"]
    decays: Float[Array, "batch width heads"]


class Constants(NamedTuple):
    """`Constants` holds one layer's small weights. The last tap is that of a token's own input."""

    taps: Float[Array, "channels taps"]
    log_rates: Float[Array, " heads"]
    biases: Float[Array, " heads"]
    scale: Float[Array, " value_dim"]


class Factors(NamedTuple):
    """`Factors` holds what each token does to the state: S <- exp(log_decay) S + key update'."""

    keys: Float[Array, "*tokens key_heads key_dim"]
    updates: Float[Array, "*tokens heads value_dim"]
    log_decays: Float[Array, "*tokens heads"]


def read(
    tokens: Tokens,
    constants: Constants,
    visible: Visible,
    state: State,
    tail: Tail,
    layer: Int[Array, ""] | int,
    *,
    epsilon: float,
    is_text: bool = False,
    kernel: Callable[..., tuple[Array, Array]] | None = None,
) -> tuple[Float[Array, "batch width outputs"], Factors]:
    """Returns one layer's normed and gated outputs for a block, and its tokens' factors.

    Args:
        tokens: The block's projections. Those of padding may be anything.
        constants: The layer's weights.
        visible: Each token's ancestors and itself, as in `Block`. Parents come before children.
        state: The state after the committed text.
        tail: The `inputs` of the last committed tokens, oldest first.
        layer: The layer's place in `state` and `tail`.
        epsilon: That of the outputs' RMS norm.
        is_text: Whether the block is one chain, in which a NaN may reach earlier tokens. Time and
            memory then grow with its width, and not with the square of that.
        kernel: What takes the place of the solve, as `specjax_kernels.recurrence.along_paths` can.
    """
    live = jnp.diagonal(visible, axis1=1, axis2=2)
    tokens = Tokens(*(_only(live, x) for x in tokens))
    heads, key_dim, value_dim = state.shape[2:]
    key_width = (tokens.inputs.shape[-1] - heads * value_dim) // 2
    parents = parents_of(visible)
    mixed = _convolved(tokens.inputs, tail[:, layer], constants.taps, parents)
    queries, keys, values = jnp.split(_only(live, mixed), [key_width, 2 * key_width], axis=-1)
    queries, keys = (_unit(x.reshape(*live.shape, -1, key_dim)) for x in (queries, keys))
    steps = jax.nn.softplus(tokens.decays + constants.biases[None, None])
    log_decays = jnp.maximum(-jnp.exp(constants.log_rates)[None, None] * steps, _LEAST_LOG_DECAY)
    log_decays = _only(live, log_decays)
    values = values.reshape(*live.shape, heads, value_dim)
    by_token = (queries * key_dim**-0.5, keys, values, jax.nn.sigmoid(tokens.strengths), log_decays)
    if kernel:
        outputs, updates = kernel(*by_token, parents, state, jnp.int32(layer))
    elif is_text and live.shape[1] > _CHUNK:
        outputs, updates = _along_text(_Heads.of(*by_token), state[:, layer])
    else:
        outputs, updates = _along_paths(_Heads.of(*by_token), visible[:, None], state[:, layer])
    outputs *= lax.rsqrt(jnp.square(outputs).mean(axis=-1, keepdims=True) + epsilon)
    outputs = (outputs * constants.scale[None, None, None]).reshape(tokens.gates.shape)
    return outputs * jax.nn.silu(tokens.gates), Factors(keys, updates, log_decays)


def advance(
    state: State, factors: Factors, path: Int[Array, "batch depth"], count: Int[Array, " batch"]
) -> State:
    """Returns all layers' states after the first `count` tokens of each row's `path`.

    `factors` are as [batch, layers, token, ...], and those of other tokens may be anything. A row
    whose `count` is 0 keeps every bit. It may also be `EMPTY` or `LOST`.
    """
    is_kept = jnp.arange(path.shape[1])[None, :] < count[:, None]

    def on_path(factor: Array) -> Array:
        taken = jax.vmap(lambda own, path: jnp.take(own, path, axis=1, mode="clip"))(factor, path)
        return _only(is_kept[:, None], taken).swapaxes(2, 3)

    keys, updates, log_decays = map(on_path, factors)
    keys = jnp.repeat(keys, updates.shape[2] // keys.shape[2], axis=2)
    new = _advanced(state, keys, updates, log_decays[..., None])
    count = count.reshape(-1, 1, 1, 1, 1)
    return jnp.select([count > 0, count == 0, count == EMPTY], [new, state, 0.0], jnp.nan)


def parents_of(visible: Visible) -> Int[Array, "batch width"]:
    """Returns each token's parent in its block, or -1 if it follows the committed text."""
    own, other = (lax.broadcasted_iota(jnp.int32, visible.shape, axis) for axis in (1, 2))
    return jnp.where(visible & (other < own), other, -1).max(axis=2)


class _Heads(NamedTuple):
    """`_Heads` holds what the rule takes of each token, as [..., heads, width, size]."""

    queries: Array
    keys: Array
    values: Array
    strengths: Array
    log_decays: Array

    @classmethod
    def of(cls, queries: Array, keys: Array, values: Array, *scalars: Array) -> "_Heads":
        """Returns the fields from arrays of [batch, width, ...], with a key for every head."""
        shared = (jnp.repeat(x, values.shape[2] // x.shape[2], axis=2) for x in (queries, keys))
        return cls(*(x.swapaxes(1, 2) for x in (*shared, values, *(x[..., None] for x in scalars))))


class _Solved(NamedTuple):
    """A `_Solved` holds all of a block's work that does not depend on the state before it."""

    updates: Array  # as they would be from a state of zeros
    probes: Array  # what the updates, and then the outputs, read of that state
    scores: Array  # how much of each update is in each output

    def after(self, state: Array) -> tuple[Array, Array]:
        """Returns the block's outputs and updates, given the state before it."""
        known, outputs = jnp.split(_product("...ik,...kv->...iv", self.probes, state), 2, axis=-2)
        updates = self.updates - known
        return outputs + _product("...ij,...jv->...iv", self.scores, updates), updates


def _solved(x: _Heads, mask: Bool[Array, "... width width"]) -> _Solved:
    """Solves for all updates at once: each depends linearly on those of its ancestors."""
    width = mask.shape[-1]
    on_path = jnp.where(mask, x.log_decays.swapaxes(-1, -2), 0)
    # The decay from j to i sums the tokens between them. A difference of two sums from the root
    # would lose a weak decay to rounding after a strong one.
    between = _product("...it,tj->...ij", on_path, jnp.tri(width, k=-1, dtype=on_path.dtype))
    decays = jnp.where(mask, jnp.exp(between), 0)
    from_root = jnp.exp(on_path.sum(axis=-1, keepdims=True))
    both = jnp.concatenate([x.keys, x.queries], axis=-2)
    overlaps, scores = jnp.split(_product("...ik,...jk->...ij", both, x.keys), 2, axis=-2)
    sides = x.strengths * jnp.concatenate([x.values, from_root * x.keys], axis=-1)
    if width > 1:
        sides = _product("...ij,...jv->...iv", _inverse(x.strengths * decays * overlaps), sides)
    updates, keys = jnp.split(sides, [x.values.shape[-1]], axis=-1)
    probes = jnp.concatenate([keys, from_root * x.queries], axis=-2)
    return _Solved(updates, probes, decays * scores)


def _inverse(lower: Float[Array, "*heads width width"]) -> Float[Array, "*heads width width"]:
    """Returns the inverse of I + L, where L is the part of `lower` below its diagonal.

    Each step joins the inverses of two neighbouring blocks. `triangular_solve` is avoided: on a CPU
    it waits for XLA's threads from within one of them, which can deadlock.
    """
    row, column = (lax.broadcasted_iota(jnp.int32, lower.shape, lower.ndim - n) for n in (2, 1))

    def join(level: Array, inverse: Array) -> Array:
        corners = jnp.where((row > column) & ((row ^ column) >> level == 1), lower, 0)
        corners = _product("...ij,...jk->...ik", corners, inverse)
        return inverse - _product("...ij,...jk->...ik", inverse, corners)

    levels = (lower.shape[-1] - 1).bit_length()
    return lax.fori_loop(0, levels, join, (row == column).astype(lower.dtype))


def _along_paths(
    x: _Heads, mask: Bool[Array, "batch 1 width width"], state: Array
) -> tuple[Array, Array]:
    """Returns the outputs and updates of a tree. A token's NaN reaches only its descendants."""
    # A masked NaN would still spread, as 0 * NaN. So it is taken out, and put back afterwards.
    is_sound = (abs(jnp.concatenate(x[1:], axis=-1)) < _LARGEST_VALUE).all(axis=-1)
    sound = _Heads(x.queries, *(_only(is_sound, each) for each in x[1:]))
    is_spoiled = (mask & ~is_sound[:, :, None, :]).any(axis=-1, keepdims=True)
    outputs, updates = (
        jnp.where(is_spoiled, jnp.nan, each).swapaxes(1, 2)
        for each in _solved(sound, mask).after(state)
    )
    return outputs, updates


def _along_text(x: _Heads, state: Array) -> tuple[Array, Array]:
    """Returns the outputs and updates of a chain, by carrying a state from chunk to chunk."""
    batch, heads, width, _ = x.keys.shape

    def in_chunks(each: Array) -> Array:
        each = jnp.pad(each, [(0, 0), (0, 0), (0, -width % _CHUNK), (0, 0)])
        return jnp.moveaxis(each.reshape(batch, heads, -1, _CHUNK, each.shape[-1]), 2, 0)

    def step(state: Array, chunk: tuple[_Solved, Array, Array]) -> tuple[Array, list[Array]]:
        solved, keys, log_decays = chunk
        outputs, updates = solved.after(state)
        return _advanced(state, keys, updates, log_decays), [outputs, updates]

    x = _Heads(*map(in_chunks, x))
    solved = _solved(x, jnp.tri(_CHUNK, dtype=bool)[None, None, None])
    outputs, updates = (
        each.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, each.shape[-1])[:, :width]
        for each in lax.scan(step, state, (solved, x.keys, x.log_decays))[1]
    )
    return outputs, updates


def _advanced(state: Array, keys: Array, updates: Array, log_decays: Array) -> Array:
    """Returns the state after a chain, whose factors are as [..., heads, width, size]."""
    width = keys.shape[-2]
    is_later = jnp.tri(width, k=-1, dtype=bool).reshape(*[1] * (keys.ndim - 2), width, width)
    keys *= jnp.exp(jnp.where(is_later, log_decays, 0).sum(axis=-2))[..., None]
    state *= jnp.exp(log_decays.sum(axis=-2, keepdims=True))
    if width > _UNROLLED:
        return state + _product("...jk,...jv->...kv", keys, updates)
    for j in range(width):  # this fuses, whereas a product's result would be a second state
        state += keys[..., j, :, None] * updates[..., j, None, :]
    return state


def _convolved(
    inputs: Float[Array, "batch width channels"],
    tail: Float[Array, "batch past channels"],
    taps: Float[Array, "channels taps"],
    parents: Int[Array, "batch width"],
) -> Float[Array, "batch width channels"]:
    """Returns the SiLU of a convolution along each token's ancestors, and on into the tail."""
    rows, past = jnp.arange(len(inputs))[:, None], tail.shape[1]
    joined, total = jnp.concatenate([tail, inputs], axis=1), inputs * taps[None, None, :, past]
    at = parents
    for tap in reversed(range(past)):
        total += joined[rows, at + past] * taps[None, None, :, tap]
        at = jnp.where(at < 0, at - 1, parents[rows, at])
    return jax.nn.silu(total)


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)


def _only(mask: Array, x: Array) -> Array:
    """Returns `x` with zeros where a mask over its leading axes is false."""
    return jnp.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), x, 0)
