"""This module runs the gated delta rule token by token, in two Triton kernels.

The columns of a head's state are independent. So a program holds a strip of them in registers, and
reads it from the stack of all layers, where XLA would first copy a layer out for its product.
Neighbouring heads share a query and a key. All arrays of numbers are float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Float, Int

State = Float[Array, "batch layers heads key_dim value_dim"]
Keys = Float[Array, "batch width key_heads key_dim"]
Values = Float[Array, "batch width heads value_dim"]

_STRIP = 32
_PARAMETERS = pltriton.CompilerParams(num_warps=4, num_stages=1)


def along_paths(
    queries: Keys,
    keys: Keys,
    values: Values,
    strengths: Float[Array, "batch width heads"],
    log_decays: Float[Array, "batch width heads"],
    parents: Int[Array, "batch width"],
    state: State,
    layer: Int[Array, ""],
    *,
    interpret: bool,
) -> tuple[Values, Values]:
    """Returns each token's output and update, from one layer's state and the token's ancestors.

    A parent comes before its children, and is -1 for a root. The state is only read.
    """
    batch, width, heads, value_dim = values.shape

    def kernel(*refs: Any) -> None:
        q_ref, k_ref, v_ref, beta_ref, g_ref, parents_ref, state_ref, layer_ref, *results = refs
        at, slots = _Strip(state.shape, keys.shape[2]), jnp.arange(pl.next_power_of_2(width))
        row, head = at.row, at.head

        def replayed(last: Array, updates: Array) -> Array:
            """Returns the state after the path to token `last`, from the updates along it."""
            _, depths = lax.while_loop(
                lambda walk: walk[0] >= 0,
                lambda walk: (parents_ref[row, walk[0]], walk[1] + (slots <= walk[0])),
                (last, jnp.zeros_like(slots)),
            )  # `depths` counts the path's tokens from each slot on

            def apply(done: Array, strip: Array) -> Array:
                token = jnp.max(jnp.where(depths == jnp.max(depths) - done, slots, 0))
                update = jnp.sum(jnp.where((slots == token)[:, None], updates, 0), axis=0)
                decayed = jnp.exp(g_ref[row, token, head]) * strip
                return decayed + at.key(k_ref, token) * update[None, :]

            first = at.matrix(state_ref, layer_ref[0])
            return lax.fori_loop(jnp.int32(0), jnp.max(depths), apply, first)

        def step(token: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (strip, updates), parent = carry, parents_ref[row, token]
            strip = lax.cond(parent == token - 1, lambda: strip, lambda: replayed(parent, updates))
            key, strip = at.key(k_ref, token), jnp.exp(g_ref[row, token, head]) * strip
            update = at.value(v_ref, token) - jnp.sum(key * strip, axis=0)
            update *= beta_ref[row, token, head]
            strip += key * update[None, :]
            output = jnp.sum(at.key(q_ref, token) * strip, axis=0)
            for ref, result in zip(results, (output, update), strict=True):
                pltriton.store(ref.at[row, token, head, at.columns], result, mask=at.is_column)
            return strip, jnp.where((slots == token)[:, None], update[None, :], updates)

        start = at.matrix(state_ref, layer_ref[0]), jnp.zeros((len(slots), _STRIP), jnp.float32)
        lax.fori_loop(jnp.int32(0), jnp.int32(width), step, start)

    return pl.pallas_call(
        kernel,
        grid=(batch, heads, pl.cdiv(value_dim, _STRIP)),
        out_shape=(jax.ShapeDtypeStruct(values.shape, jnp.float32),) * 2,
        compiler_params=_PARAMETERS,
        interpret=interpret,
        name="read_state",
    )(queries, keys, values, strengths, log_decays, parents, state, layer[None])


def advance(
    state: State,
    keys: Float[Array, "batch layers room key_heads key_dim"],
    updates: Float[Array, "batch layers room heads value_dim"],
    log_decays: Float[Array, "batch layers room heads"],
    path: Int[Array, "batch depth"],
    count: Int[Array, " batch"],
    fill: Float[Array, " batch"],
    *,
    interpret: bool,
) -> State:
    """Returns the state after the first `count` tokens of each row's `path`, changed in place.

    A row whose `count` is 0 is not touched. One whose `count` is negative is set to its `fill`.
    """
    batch, layers, heads, _, value_dim = state.shape

    def kernel(*refs: Any) -> None:
        k_ref, u_ref, g_ref, path_ref, count_ref, fill_ref, state_ref = refs[1:]
        at = _Strip(state.shape, keys.shape[3])
        row, layer = at.row, lax.div(pl.program_id(1), jnp.int32(heads))

        def apply(index: Array, strip: Array) -> Array:
            token = path_ref[row, index]
            decayed = jnp.exp(g_ref[row, layer, token, at.head]) * strip
            return decayed + at.key(k_ref, layer, token) * at.value(u_ref, layer, token)[None, :]

        @pl.when(count_ref[row] != 0)
        def _() -> None:
            strip = lax.fori_loop(jnp.int32(0), count_ref[row], apply, at.matrix(state_ref, layer))
            strip = jnp.where(count_ref[row] < 0, fill_ref[row], strip)
            pltriton.store(at.within(state_ref, layer), strip, mask=at.is_inside)

    return pl.pallas_call(
        kernel,
        grid=(batch, layers * heads, pl.cdiv(value_dim, _STRIP)),
        out_shape=jax.ShapeDtypeStruct(state.shape, jnp.float32),
        input_output_aliases={0: 0},
        compiler_params=_PARAMETERS,
        interpret=interpret,
        name="advance_state",
    )(state, keys, updates, log_decays, path, count, fill)


class _Strip:
    """A `_Strip` locates a program's columns of one head, and loads them padded with zeros."""

    def __init__(self, state: tuple[int, ...], key_heads: int) -> None:
        heads, key_dim, value_dim = state[2:]
        self.row, self.head = pl.program_id(0), lax.rem(pl.program_id(1), jnp.int32(heads))
        self.key_head = lax.div(self.head, jnp.int32(heads // key_heads))
        self.lines = jnp.arange(pl.next_power_of_2(key_dim))
        self.columns = pl.program_id(2) * _STRIP + jnp.arange(_STRIP)
        self.is_line, self.is_column = self.lines < key_dim, self.columns < value_dim
        self.is_inside = self.is_line[:, None] & self.is_column[None, :]

    def within(self, state_ref: Any, layer: Array) -> Any:
        """Returns the reference to the strip in a layer of the state."""
        return state_ref.at[self.row, layer, self.head, self.lines[:, None], self.columns[None, :]]

    def matrix(self, state_ref: Any, layer: Array) -> Float[Array, "lines columns"]:
        """Returns the strip of a layer's state."""
        return pltriton.load(self.within(state_ref, layer), mask=self.is_inside, other=0)

    def key(self, ref: Any, *token: Array) -> Float[Array, "lines 1"]:
        """Returns a token's key or query."""
        own = ref.at[self.row, *token, self.key_head, self.lines]
        return pltriton.load(own, mask=self.is_line, other=0)[:, None]

    def value(self, ref: Any, *token: Array) -> Float[Array, " columns"]:
        """Returns the strip's part of a token's value or update."""
        own = ref.at[self.row, *token, self.head, self.columns]
        return pltriton.load(own, mask=self.is_column, other=0)
