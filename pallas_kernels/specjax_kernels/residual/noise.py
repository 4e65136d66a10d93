"""This module computes the sampling noise inside a kernel, from a key and a token id.

Sampling is a race: token v arrives after an exponential time divided by its mass, and the first
arrival wins. That is the Gumbel-max trick without its logarithms, and needs no normalising.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

Log1p = Callable[[Array], Array]
# A key is two words. Each is a column with one number per row, or a scalar for a single row.
Key = tuple[Int32[Array, "*column"], Int32[Array, "*column"]]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(key: Key, count: Int32[Array, "*rows tile"]) -> Int32[Array, "*rows tile"]:
    """Returns the first word of the Threefry-2x32-20 hash at the counter `(count, 0)`.

    The hash is that of Salmon et al. (2011). JAX's own primitive for it does not lower inside a
    Triton kernel.
    """
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = count + schedule[0], jnp.zeros_like(count) + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = x ^ ((y << bits) | lax.shift_right_logical(y, jnp.int32(32 - bits)))
        x, y = x + schedule[group % 3], y + schedule[(group + 1) % 3] + group
    return x


def exponential(
    key: Key,
    token: Int32[Array, "*rows tile"],
    log1p: Log1p = jnp.log1p,
) -> Float[Array, "*rows tile"]:
    """Returns standard exponential noise for each token, which is positive and finite.

    An unlikely token wins only with a value near zero, so that end keeps all 31 random bits.
    """
    bits = threefry(key, token) & 0x7FFFFFFF
    uniform = (bits.astype(jnp.float32) + 0.5) * 2.0**-31
    return -log1p(-jnp.minimum(uniform, 1 - 2.0**-24))


def log1p_by_series(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns `log(1 + x)` to float32's precision for x in (-1, 0]. Mosaic GPU has no `log1p`.

    Near zero, where `1 + x` would lose the digits of x, it sums the series of `2 atanh(x / (2 +
    x))`.
    """
    ratio = x / (2 + x)
    square = ratio * ratio
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return jnp.where(x > -0.25, ratio * series, jnp.log(1 + x))
