"""This module tests a back end against plain JAX on small inputs, before "auto" chooses it."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax_kernels.attention import verification_attention
from specjax_kernels.residual import sample_residual
from specjax_kernels.writing import store

_TOLERANCE = 0.05  # for attention's averages of standard normal values, in bfloat16


def fault(backend: str) -> str | None:
    """Runs a back end's kernels on the default device, and returns what went wrong, or None."""
    with ThreadPoolExecutor(1) as apart:  # a new thread is outside the caller's trace and mesh
        try:
            return apart.submit(_compare, backend).result()
        except Exception as error:  # compilers and drivers raise many kinds
            return f"{type(error).__name__}: {error}".splitlines()[0]


def _compare(backend: str) -> str | None:
    """Returns a message that names the first kernel to disagree with plain JAX, or None."""
    rng = np.random.default_rng(0)

    def normal(shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    keys, values = normal((2, 2, 1, 2, 256, 64)).astype(jnp.bfloat16)
    chain = np.broadcast_to(np.tri(5, dtype=bool), (2, 5, 5))
    lengths = np.array([200, 3], np.int32)
    attention = (normal((2, 5, 8, 64)) / 4, keys, values, lengths, chain)
    sampling = (np.arange(8, dtype=np.uint32).reshape(4, 2), *normal((2, 4, 3000)))
    writing = (keys, values, lengths, *normal((2, 2, 5, 2, 64)), chain[:, 3])
    trials: dict[Callable[..., Any], tuple[Any, ...]] = {
        verification_attention: attention,
        sample_residual: sampling,
        store: writing,
    }
    for kernel, arguments in trials.items():
        found, expected = (
            np.asarray(jax.jit(functools.partial(kernel, backend=name))(*arguments), np.float32)
            for name in (backend, "xla")
        )
        if not np.allclose(found, expected, rtol=0, atol=_TOLERANCE):
            return f"{kernel.__name__} differs from plain JAX"
    return None
