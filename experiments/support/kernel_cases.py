"""This module has the cases on which kernels are benchmarked and tuned, and their timer."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import specjax_kernels as kernels

KERNELS = [name for name in kernels.BACKENDS if name != "xla"]
INTERPRETERS = [name for name in KERNELS if name.endswith("-interpret")]

Call = tuple[Callable[..., Array], Sequence[Array]]  # a function and its arguments


@dataclasses.dataclass(frozen=True)
class Attention:
    """An `Attention` case is one layer's attention, by default Llama 3 8B's over four drafts."""

    kernel: ClassVar = "attention"
    tolerance: ClassVar = 2**-6  # a few roundings to bfloat16

    batch: int = 1
    context: int = 4000
    width: int = 5
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dtype: str = "bfloat16"
    ragged: bool = False  # whether the rows' lengths range from short to `context`
    tree: bool = False  # whether the drafts form a binary tree, and not a chain

    @property
    def capacity(self) -> int:
        """Returns the cache's size: the least power of two that holds the context and block."""
        return 1 << (self.context + self.width - 1).bit_length()

    def inputs(self) -> tuple[Array, ...]:
        """Returns random queries, keys and values, the rows' lengths and the block's mask."""
        seeds = jax.random.split(jax.random.key(0), 3)
        queries = jax.random.normal(seeds[0], (self.batch, self.width, self.heads, self.dim))
        cache = (self.batch, 1, self.kv_heads, self.capacity, self.dim)
        keys, values = (jax.random.normal(seed, cache, self.dtype) for seed in seeds[1:])
        shares = np.arange(1, self.batch + 1) / self.batch if self.ragged else np.ones(self.batch)
        visible = np.eye(self.width, dtype=bool)
        for node in range(1, self.width):
            visible[node] |= visible[(node - 1) // 2 if self.tree else node - 1]
        return (
            (queries * self.dim**-0.5).astype(self.dtype),
            keys,
            values,
            jnp.asarray(self.context * shares, jnp.int32),
            jnp.tile(visible, (self.batch, 1, 1)),
        )

    def call(self, backend: str) -> Call:
        """Returns the back end's attention function and its arguments."""
        return functools.partial(kernels.verification_attention, backend=backend), self.inputs()

    def obstacle(self, backend: str) -> str | None:
        """Returns why the back end cannot run this case here, or None if it can."""
        cache = {"dtype": self.dtype, "head_size": self.dim, "capacity": self.capacity}
        return kernels.obstacle(backend, **cache)

    @staticmethod
    def error(actual: Float[Array, "*heads dim"], expected: Float[Array, "*heads dim"]) -> float:
        """Returns the largest relative distance over all queries and heads. A NaN counts as 1."""
        distance = jnp.linalg.norm(actual.astype(jnp.float32) - expected, axis=-1)
        ratios = np.asarray(distance / jnp.linalg.norm(expected, axis=-1))
        return float(np.nan_to_num(ratios, nan=1.0).max())


@dataclasses.dataclass(frozen=True)
class Residual:
    """A `Residual` case samples one correction token for each row from dense logits."""

    kernel: ClassVar = "residual"
    tolerance: ClassVar = 0.0

    batch: int = 1
    vocab: int = 128_256

    def call(self, backend: str) -> Call:
        """Returns the back end's sampling function and its arguments."""
        seeds = jax.random.split(jax.random.key(0, impl="threefry2x32"), self.batch + 1)
        p, noise = jax.random.normal(seeds[0], (2, self.batch, self.vocab))
        inputs = (jax.random.key_data(seeds[1:]), p, p + noise)
        return functools.partial(kernels.sample_residual, backend=backend), inputs

    def obstacle(self, backend: str) -> str | None:
        """Returns why the back end cannot run here, or None if it can."""
        return kernels.obstacle(backend)

    @staticmethod
    def error(actual: Int[Array, " batch"], expected: Int[Array, " batch"]) -> float:
        """Returns the share of tokens that differ."""
        return float((actual != expected).mean())


Case = Attention | Residual

CASES: dict[str, Case] = {
    "Llama 3 8B, k = 4, 4,000 tokens": Attention(),
    "the same, 8 rows": Attention(batch=8),
    "the same, 8 ragged rows": Attention(batch=8, ragged=True),
    "Llama 3 8B, k = 4, 500 tokens": Attention(context=500),
    "Llama 3 8B, k = 4, 32,000 tokens": Attention(context=32_000),
    "Llama 3 8B, a tree of 32, 4,000 tokens": Attention(width=32, tree=True),
    "Llama 3 8B, prefill after 3,800 tokens": Attention(width=256, context=3800),
    "Llama 3.2 1B, plain, 4,000 tokens": Attention(width=1, dim=64),
    "Gemma 3 4B, k = 4, 4,000 tokens": Attention(heads=8, kv_heads=4, dim=256),
    "128,256 tokens": Residual(),
    "128,256 tokens, 8 rows": Residual(batch=8),
    "50,257 tokens, 8 rows": Residual(batch=8, vocab=50_257),
    "262,144 tokens, 32 rows": Residual(batch=32, vocab=262_144),
}
TINY_CASES: dict[str, Case] = {
    "tiny attention": Attention(batch=2, context=50, heads=2, kv_heads=1, dim=64, ragged=True),
    "tiny vocabulary": Residual(batch=2, vocab=300),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """An `Outcome` says whether one kernel was right on one case, and how long it took."""

    status: str  # "timed", "wrong", "failed" or "not run"
    error: float | None = None
    seconds: float | None = None
    reason: str | None = None


@dataclasses.dataclass(frozen=True)
class Timer:
    """A `Timer` times a function as a model would run it: among other calls, on uncached data."""

    calls: int = 32  # the most calls in one program, so that its dispatch counts for little
    memory: int = 2**30  # bytes for the calls' copies of the arguments, more than a cache holds
    runs: int = 10  # runs of the program in one sample, without waiting in between
    samples: int = 5

    def seconds(self, function: Callable[..., Array], arguments: Sequence[Array]) -> float:
        """Returns the median time of one call of the function."""
        return self.compile(function, arguments)()

    def compile(
        self, function: Callable[..., Array], arguments: Sequence[Array]
    ) -> Callable[[], float]:
        """Compiles what `seconds` runs, and returns a function that does the timing."""
        count = min(self.calls, max(2, self.memory // sum(x.nbytes for x in arguments)))
        once = jax.jit(function)

        @jax.jit
        def in_turn(copies: list[list[Array]]) -> list[Array]:
            results: list[Array] = []
            for copy in copies:  # the barrier makes each call wait for the one before
                copy, results[-1:] = jax.lax.optimization_barrier((copy, results[-1:]))
                results.append(once(*copy))
            return results

        program = in_turn.lower([list(arguments)] * count).compile()

        def seconds() -> float:
            copies = [[jnp.copy(x) for x in arguments] for _ in range(count)]
            return self.median(lambda: program(copies)) / count

        return seconds

    def median(self, run: Callable[[], object]) -> float:
        """Returns the median time of `run`, after a first call that may compile."""
        jax.block_until_ready(run())
        times = []
        for _ in range(self.samples):
            began = time.perf_counter()
            for _ in range(self.runs):
                result = run()
            jax.block_until_ready(result)
            times.append((time.perf_counter() - began) / self.runs)
        return statistics.median(times)


TINY_TIMER = Timer(calls=1, runs=1, samples=1)


def trial(case: Case, prepare: Callable[[], Call], timer: Timer) -> Callable[[], Outcome]:
    """Compiles a call and checks it against the case's reference.

    The function that is returned times the call, if it agreed, and gives the outcome.
    """
    expected = _reference(case)
    try:
        function, arguments = prepare()
        error = case.error(jax.jit(function)(*arguments), expected)
        if error > case.tolerance:
            return lambda: Outcome("wrong", error, reason=f"{error:.2g} from the reference")
        seconds = timer.compile(function, arguments)
    except Exception as refusal:  # each compiler and library has errors of its own
        return functools.partial(Outcome, "failed", reason=summary(refusal))
    return lambda: Outcome("timed", error, seconds())


def measure(case: Case, prepare: Callable[[], Call], timer: Timer) -> Outcome:
    """Checks a call against the case's reference, and times it only if it agrees."""
    finish = trial(case, prepare, timer)
    try:
        return finish()
    except Exception as refusal:  # such as a lack of memory for the copies
        return Outcome("failed", reason=summary(refusal))


def summary(error: Exception) -> str:
    """Returns the error's type and the start of its message, in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def device_backends() -> list[str]:
    """Returns the names of the kernels that are written for this kind of device."""
    names = {"tpu": ["pallas-tpu"], "gpu": ["pallas-triton", "pallas-mosaic-gpu"]}
    return names.get(jax.default_backend(), [])


@functools.cache
def _reference(case: Case) -> Array:
    function, arguments = case.call("xla")
    return jax.jit(function)(*arguments)
