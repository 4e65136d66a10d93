"""This module has the random streams, where a request, a purpose and a counter name each draw."""

import enum
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.core.part import Part
from specjax.core.state import State
from specjax_kernels import sample_residual


class Purpose(enum.IntEnum):
    """A `Purpose` names one of a request's three streams, in the order of `State.counters`."""

    PROPOSAL = 0
    ACCEPTANCE = 1
    TERMINAL = 2


class Stream(struct.PyTreeNode):
    """A `Stream` gives a drafter or a rule its random draws, in place of a JAX key.

    A round's draws are numbered from 0 in each stream. Draws with different numbers are
    independent, and the same number gives the same noise again. The round moves the counter.
    """

    _key: UInt32[Array, "batch 2"]
    _counter: Int[Array, " batch"]
    _purpose: Purpose = struct.field(pytree_node=False)
    _kernels: str = struct.field(pytree_node=False)
    _lane: tuple[int, int] = struct.field(pytree_node=False, default=(0, 1), kw_only=True)

    def lane(self, index: int, lanes: int) -> Self:
        """Returns one of `lanes` proposal streams that share no draw, for nested drafters.

        An acceptance or a terminal stream is returned as it is.
        """
        offset, stride = self._lane
        own = self.replace(_lane=(offset + index * stride, stride * lanes))
        return own if self._purpose == Purpose.PROPOSAL else self

    def bernoulli(
        self, probability: Float[Array, "batch n"], number: Int[Array, "*batch"] | int = 0
    ) -> Bool[Array, "batch n"]:
        """Tosses n coins, with the draws from `number` on, and returns which came true.

        A probability of 0 never comes true, and 1 always does.
        """
        dtype = jnp.promote_types(probability.dtype, jnp.float32)
        return self._uniforms(probability.shape[1], dtype, number) < probability

    def categorical(
        self, logits: Float[Array, "batch vocab"], number: Int[Array, "*batch"] | int = 0
    ) -> Int[Array, " batch"]:
        """Draws one token in each row from `softmax(logits)`, using draw `number`."""
        keys = jax.random.key_data(self._keys(number))
        return sample_residual(keys, logits, backend=self._kernels)

    def residual(
        self,
        p: Float[Array, "batch vocab"],
        q: Float[Array, "batch vocab"] | Int[Array, " batch"],
        *,
        weight: Float[Array, " batch"] | float = 1.0,
        number: Int[Array, "*batch"] | int = 0,
    ) -> Int[Array, " batch"]:
        """Draws one token in each row in proportion to `max(weight * p - q, 0)`.

        `p` and `q` are logits, and `q` may instead be the token of a point mass. See
        `specjax_kernels.sample_residual`.
        """
        keys = jax.random.key_data(self._keys(number))
        return sample_residual(keys, p, q, weight=weight, backend=self._kernels)

    def uniform(self, n: int) -> Float[Array, "batch n"]:
        """Returns draws 0 to n - 1 as raw noise in [0, 1), which the checker cannot enumerate."""
        return self._uniforms(n, jnp.float32)

    def gumbel(
        self, size: int, number: Int[Array, "*batch"] | int = 0
    ) -> Float[Array, "batch size"]:
        """Returns one draw as raw Gumbel noise, which the checker cannot enumerate."""
        return jax.vmap(lambda key: jax.random.gumbel(key, (size,), jnp.float32))(
            self._keys(number)
        )

    def _uniforms(
        self, n: int, dtype: DTypeLike, first: Int[Array, "*batch"] | int = 0
    ) -> Float[Array, "batch n"]:
        def draw(i: Int[Array, ""]) -> Float[Array, " batch"]:
            return jax.vmap(lambda key: jax.random.uniform(key, (), dtype))(self._keys(first + i))

        return jax.vmap(draw, out_axes=1)(jnp.arange(n))

    def _numbered(self, number: Array | int) -> Array | int:
        """Returns the number that a draw of this lane has in the whole stream."""
        return self._lane[0] + self._lane[1] * number

    def _keys(self, number: Int[Array, "*batch"] | int) -> Array:
        """Returns each row's key for the draw with this number."""
        number = self._numbered(number)
        purpose = jnp.full_like(self._counter, self._purpose)
        stream = fold_in(wrap(self._key), purpose)
        if self._purpose == Purpose.PROPOSAL:  # rounds never overlap, however many draws they take
            return fold_in(fold_in(stream, self._counter), jnp.zeros_like(purpose) + number)
        return fold_in(stream, self._counter + number)


class Chance(Part):
    """A `Chance` makes a decoder's random streams. The checker swaps in one that enumerates."""

    def stream(self, state: State, purpose: Purpose, kernels: str) -> Stream:
        """Returns the stream for one purpose at a state's counters. `kernels` names a back end."""
        return Stream(state.key, state.counters[:, purpose], purpose, kernels)


def logged_uniforms(stream: Stream, n: int, dtype: DTypeLike) -> Float[Array, "batch n"]:
    """Returns the uniforms behind `stream.bernoulli`, for the log. They must decide nothing."""
    return stream._uniforms(n, dtype)


def wrap(key_data: UInt32[Array, "batch 2"]) -> Array:
    """Returns Threefry keys from their data, so that JAX's default never changes a seed's text."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


fold_in = jax.vmap(jax.random.fold_in)
