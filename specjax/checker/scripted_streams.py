"""Streams that follow a script, so that the enumeration runs the very code that samples.

The script gives each numbered draw one uniform, and a draw inverts its distribution there. It also
tells the host how far that uniform could rise before the result would change.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax.core.randomness import Chance, Purpose, Stream
from specjax.core.state import State
from specjax_kernels import residual_mass

T = TypeVar("T")
Script = Float[np.ndarray, "batch purpose draws"]

# A compiled round can call back to one place only, so one scripted round runs at a time.
_lock = threading.Lock()
_reports: list[tuple[Purpose, np.ndarray, np.ndarray]] = []


class NotEnumerable(Exception):
    """The message says why."""


def follow(script: Script, run: Callable[[Chance], T]) -> tuple[T, Script]:
    """What `run` gives, and the upper corner of a box of scripts that all give the same."""
    with _lock:
        _reports.clear()
        result = jax.device_get(run(ScriptedChance(script)))
        jax.effects_barrier()
        reports = list(_reports)
    upper, rows = np.ones_like(script), np.arange(len(script))[:, None]
    for purpose, numbers, bounds in reports:
        if numbers.min() < 0 or numbers.max() >= script.shape[2]:
            raise NotEnumerable(
                f"a {purpose.name.lower()} draw has a number outside 0 to {script.shape[2] - 1}"
            )
        at = (rows, int(purpose), numbers)
        floats = np.ascontiguousarray(bounds).view(f"f{4 * bounds.shape[-1]}")[..., 0]
        upper[at] = np.fmin(upper[at], floats)
    return result, upper


class ScriptedChance(Chance):
    script: Script

    def stream(self, state: State, purpose: Purpose, kernels: str) -> Stream:
        own = jnp.asarray(self.script)[:, purpose]
        return _ScriptedStream(state.key, state.counters[:, purpose], purpose, kernels, own)


class _ScriptedStream(Stream):
    _script: Float[Array, "batch draws"]

    def bernoulli(
        self, probability: Float[Array, "batch n"], number: Int[Array, "*batch"] | int = 0
    ) -> Bool[Array, "batch n"]:
        result = self._uniforms(probability.shape[1], float, number) < probability
        self._report(self._numbers(probability.shape[1], number), jnp.where(result, probability, 1))
        return result

    def categorical(
        self, logits: Float[Array, "batch vocab"], number: Int[Array, "*batch"] | int = 0
    ) -> Int[Array, " batch"]:
        return self._invert(residual_mass(logits.astype(float)), number)

    def residual(
        self,
        p: Float[Array, "batch vocab"],
        q: Float[Array, "batch vocab"] | Int[Array, " batch"],
        *,
        weight: Float[Array, " batch"] | float = 1.0,
        number: Int[Array, "*batch"] | int = 0,
    ) -> Int[Array, " batch"]:
        return self._invert(residual_mass(p.astype(float), q, weight=weight), number)

    def uniform(self, *_: Any, **__: Any) -> NoReturn:
        raise NotEnumerable(f"the {self._purpose.name.lower()} stream is asked for raw noise")

    gumbel = uniform

    def _uniforms(
        self, n: int, dtype: DTypeLike, first: Int[Array, "*batch"] | int = 0
    ) -> Float[Array, "batch n"]:
        return jnp.take_along_axis(self._script, self._numbers(n, first), axis=1, mode="clip")

    def _numbers(self, n: int, first: Int[Array, "*batch"] | int) -> Int[Array, "batch n"]:
        numbers = jnp.broadcast_to(first, len(self._script))[:, None] + jnp.arange(n)[None, :]
        return jnp.asarray(self._numbered(numbers), jnp.int32)

    def _invert(
        self, mass: Float[Array, "batch vocab"], number: Int[Array, "*batch"] | int
    ) -> Int[Array, " batch"]:
        numbers, uniform = self._numbers(1, number), self._uniforms(1, float, number)
        possible = mass > 0
        is_last = lax.cumsum(possible.astype(jnp.int32), 1, reverse=True) == 1
        ends = jnp.where(is_last, 1, mass.cumsum(axis=1) / mass.sum(axis=1, keepdims=True))
        above = possible & (ends > uniform)
        self._report(numbers, jnp.where(above, ends, 1).min(axis=1, keepdims=True))
        return lax.argmax(above.astype(jnp.int32), 1, jnp.int32)

    def _report(self, numbers: Int[Array, "batch n"], bounds: Float[Array, "batch n"]) -> None:
        # A callback's thread may not have 64-bit types on, so the bounds travel as words.
        words = bounds.astype(float)[..., None].view(jnp.uint32)
        if numbers.size:
            jax.debug.callback(functools.partial(_receive, self._purpose), numbers, words)


def _receive(purpose: Purpose, numbers: Array, words: Array) -> None:
    _reports.append((purpose, np.array(numbers), np.array(words)))
