"""This module gives the gain from speculative decoding in closed form (Leviathan et al., 2022).

It assumes that each of a round's `k` drafts is accepted with probability `alpha`, and costs `c`
passes of the target. Arguments broadcast. Numbers give a number, JAX arrays give a JAX array, under
`jit` too, and anything else is computed by NumPy in float64.

>>> round(expected_tokens(0.8, 5), 2), round(speedup(0.8, 5, 0.05), 2), best_k(0.8, 0.05)
(3.69, 2.95, 8)
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from specjax.support.validation import MAX_K, integer

# The largest value of each argument, and its range in words.
_RANGES = {
    "alpha": (1, "from 0 to 1"),
    "k": (np.inf, "at least 0"),
    "c": (np.finfo(np.float64).max, "finite and at least 0"),
}


def expected_tokens(alpha: ArrayLike, k: ArrayLike) -> Any:
    """Returns the expected tokens per round, which is 1 + alpha + ... + alpha**k.

    That includes the correction or bonus token. `k` may be infinite.
    """
    return _unwrapped(_geometric_sum(*_checked(alpha=alpha, k=k)))


def speedup(alpha: ArrayLike, k: ArrayLike, c: ArrayLike) -> Any:
    """Returns the speed-up over plain decoding, if verifying k + 1 tokens costs as much as one."""
    xp, alpha, k, c = _checked(alpha=alpha, k=k, c=c)
    return _unwrapped(_geometric_sum(xp, alpha, k) / (xp.where(c > 0, k, 0) * c + 1))


def operations(alpha: ArrayLike, k: ArrayLike, c: ArrayLike) -> Any:
    """Returns the factor by which speculation multiplies the arithmetic of plain decoding.

    Here `c` is the drafter's operations per token, divided by the target's.
    """
    xp, alpha, k, c = _checked(alpha=alpha, k=k, c=c)
    return _unwrapped((k * (c + 1) + 1) / _geometric_sum(xp, alpha, k))


def best_k(alpha: ArrayLike, c: ArrayLike, *, max_k: int = MAX_K) -> Any:
    """Returns the smallest k up to `max_k` with the highest speed-up. It is 0 unless alpha > c."""
    xp, alpha, c = _checked(alpha=alpha, c=c)
    steps = xp.arange(integer("max_k", max_k, maximum=2**16), dtype=alpha.dtype)
    alpha, c, k = xp.broadcast_arrays(alpha[..., None], c[..., None], steps)
    # One more draft adds alpha**(k + 1) tokens for c. Once that stops paying, it never pays again.
    pays = alpha ** (k + 1) * (k * c + 1) > c * _geometric_sum(xp, alpha, k)
    return _unwrapped((pays | ((c == 0) & (alpha > 0))).sum(axis=-1))


def _geometric_sum(xp: Any, alpha: Any, k: Any) -> Any:
    """Returns 1 + alpha + ... + alpha**k, computed with the array module `xp`."""
    inside = (alpha > 0) & (alpha < 1)
    safe = xp.where(inside, alpha, 0.5)
    series = xp.expm1((k + 1) * xp.log(safe)) / (safe - 1)  # stays precise near alpha = 1
    return xp.where(inside & (k > 0), series, xp.where(alpha == 1, k + 1, 1))


def _checked(**given: Any) -> list[Any]:
    """Returns the array module to compute with, and then the values as floats of one shape.

    Raises:
        ValueError: If a value that is not traced is out of range.
    """
    xp: Any = jnp if any(isinstance(value, jax.Array) for value in given.values()) else np
    for name, value in given.items():
        if not isinstance(value, jax.core.Tracer):
            values, (most, wanted) = np.asarray(value), _RANGES[name]
            is_number = values.dtype.kind in "iufV"
            if not (is_number and ((values >= 0) & (values.astype(float) <= most)).all()):
                raise ValueError(f"{name} must be {wanted}, not {value!r:.60}")
    return [xp, *xp.broadcast_arrays(*(xp.asarray(value, float) for value in given.values()))]


def _unwrapped(array: Any) -> Any:
    """Returns a NumPy scalar as a Python number, and any other array as it is."""
    return array if isinstance(array, jax.Array) or np.ndim(array) else array.item()
