"""This job describes the machine, and measures the rates from which the roofline is drawn."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float
from support import kernel_cases as cases

from accelerator.jobs import Record, Setup, Turn

PACKAGES = ("specjax", "jax", "jaxlib", "flax", "torch", "triton", "transformers")

Vector = Float[Array, " size"]


def measure(setup: Setup, turn: Turn) -> Iterator[Record]:
    """Yields the facts, the most needed first. The runner merges them into one record."""
    device = jax.devices()[0]
    yield {
        "platform": device.platform,
        "kind": device.device_kind,
        "runtime": device.client.platform_version,
        "memory_bytes": (device.memory_stats() or {}).get("bytes_limit", 0),
        "cores": len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count(),
        "versions": {"python": platform.python_version(), **{n: _version(n) for n in PACKAGES}},
        "variables": {n: v for n, v in os.environ.items() if n.startswith(("XLA_", "SPECJAX_"))},
        "kernels": cases.device_backends() or cases.INTERPRETERS,
    }
    if device.platform == "cpu" and not setup.tiny:
        return
    turn()
    timer = cases.TINY_TIMER if setup.tiny else cases.Timer()
    yield _rates(timer, 256 if setup.tiny else 8192)
    yield {"sync_seconds": _sync(timer)}
    yield {"launch_seconds": _launch(timer)}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _rates(timer: cases.Timer, side: int) -> Record:
    """Returns the rates of reading, of copying and of a product, all on random numbers.

    The roofline takes the faster of the first two. A copy counts the bytes read and written.
    """
    large = jax.random.uniform(jax.random.key(0), (8 * side, side))
    square = (large[:side] - 0.5).astype(jnp.bfloat16)
    total, negative, product = map(jax.jit, (jnp.sum, jnp.negative, jnp.matmul))
    read = large.nbytes / timer.median(lambda: total(large))

    def copy() -> Array:  # each result replaces its input, so few are alive at once
        nonlocal large
        large = negative(large)
        return large

    copied = 2 * large.nbytes / timer.median(copy)
    return {
        "read_bytes_per_second": read,
        "copy_bytes_per_second": copied,
        "bytes_per_second": max(read, copied),
        "flops_per_second": 2 * side**3 / timer.median(lambda: product(square, square)),
    }


def _sync(timer: cases.Timer, trips: int = 200) -> float:
    """Returns what a loop's trip costs more when only the device knows if it is the last."""

    def loop(count: Array | int, x: Vector) -> Vector:
        return lax.fori_loop(0, count, lambda _, x: jnp.sin(x), x)

    x, unknown, known = jnp.ones(1024), jax.jit(loop), jax.jit(loop, static_argnums=0)
    return (timer.median(lambda: unknown(trips, x)) - timer.median(lambda: known(trips, x))) / trips


def _launch(timer: cases.Timer) -> float | None:
    """Returns the time of one more small kernel in a chain, or None if XLA merges the chain."""

    def chain(length: int, x: Vector) -> Vector:
        for _ in range(length):
            x = lax.optimization_barrier(jnp.sin(x))
        return x

    def run(length: int) -> tuple[int, float]:
        x = jnp.ones(1024)
        program = jax.jit(chain, static_argnums=0).lower(length, x).compile()
        return len(re.findall(r" fusion\(", program.as_text())), timer.median(lambda: program(x))

    (few, short), (many, long) = run(64), run(320)
    return (long - short) / (many - few) if many - few >= 128 else None
