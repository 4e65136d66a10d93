"""What speculation gains, in closed form (Leviathan et al., 2022).

Each draft is taken to be accepted with probability `alpha`, and to cost `c` passes of the target.
Arguments broadcast. Numbers give a number, JAX arrays give a JAX array, under `jit` too, and
anything else is computed by NumPy in float64.

>>> round(expected_tokens(0.8, 5), 2), round(speedup(0.8, 5, 0.05), 2), best_k(0.8, 0.05)
(3.69, 2.95, 8)
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from specjax.support.validation import MAX_K, integer

_RANGES = {"alpha": "from 0 to 1", "k": "at least 0", "c": "finite and at least 0"}


def expected_tokens(alpha: ArrayLike, k: ArrayLike) -> Any:
    """Tokens per round, the last one included: 1 + alpha + ... + alpha**k. k may be infinite."""
    return _result(_tokens(*_checked(alpha=alpha, k=k)))


def speedup(alpha: ArrayLike, k: ArrayLike, c: ArrayLike) -> Any:
    """Against plain decoding, if verifying k + 1 tokens costs what one does."""
    xp, alpha, k, c = _checked(alpha=alpha, k=k, c=c)
    return _result(_tokens(xp, alpha, k) / (xp.where(c > 0, k, 0) * c + 1))


def operations(alpha: ArrayLike, k: ArrayLike, c: ArrayLike) -> Any:
    """The factor by which arithmetic grows. Here `c` is the ratio of operations for a token."""
    xp, alpha, k, c = _checked(alpha=alpha, k=k, c=c)
    return _result((k * (c + 1) + 1) / _tokens(xp, alpha, k))


def best_k(alpha: ArrayLike, c: ArrayLike, *, max_k: int = MAX_K) -> Any:
    """The least k up to `max_k` with the highest speedup. It is 0 unless alpha > c."""
    xp, alpha, c = _checked(alpha=alpha, c=c)
    steps = xp.arange(integer("max_k", max_k, maximum=2**16))
    alpha, c, k = xp.broadcast_arrays(alpha[..., None], c[..., None], _beside(xp, steps, alpha))
    # One more draft adds alpha**(k + 1) tokens for c. Once that stops paying, it never pays again.
    pays = alpha ** (k + 1) * (k * c + 1) > c * _tokens(xp, alpha, k)
    return _result((pays | ((c == 0) & (alpha > 0))).sum(axis=-1))


def _beside(xp: Any, steps: Any, like: Any) -> Any:
    return xp.reshape(steps, (*[1] * like.ndim, -1)).astype(like.dtype)


def _tokens(xp: Any, alpha: Any, k: Any) -> Any:
    inside = (alpha > 0) & (alpha < 1)
    safe = xp.where(inside, alpha, 0.5)
    series = xp.expm1((k + 1) * xp.log(safe)) / (safe - 1)  # keeps its digits near alpha = 1
    return xp.where(inside & (k > 0), series, xp.where(alpha == 1, k + 1, 1))


def _checked(**given: Any) -> list[Any]:
    """NumPy or its JAX twin, and then the values as floats of one shape."""
    xp: Any = jnp if any(isinstance(value, jax.Array) for value in given.values()) else np
    arrays = []
    for name, value in given.items():
        if not isinstance(value, jax.core.Tracer):
            values = np.asarray(value)
            most = {"alpha": 1, "k": np.inf, "c": np.finfo(np.float64).max}[name]
            is_number = values.dtype.kind in "iufV"
            if not (is_number and ((values >= 0) & (values.astype(float) <= most)).all()):
                raise ValueError(f"{name} must be {_RANGES[name]}, not {value!r:.60}")
        arrays.append(xp.asarray(value, float))
    return [xp, *xp.broadcast_arrays(*arrays)]


def _result(array: Any) -> Any:
    return array if isinstance(array, jax.Array) or np.ndim(array) else array.item()
