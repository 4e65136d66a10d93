"""This module draws random weights on the device, since the host is slow to make and send them."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

import specjax as sj

_INT8_DEVIATION = 73.3  # of the integers from -127 to 127


def drawn(shapes: sj.Model, seed: int) -> sj.Model:
    """Returns a model from `model_shapes` with weights, whose products keep their inputs' size.

    They get a version, so that nothing reads them back to the host to identify them.
    """
    like, params = shapes.params, {}
    for number, (name, leaf) in enumerate(like.items()):
        if ".weight" in name:
            key = jax.random.fold_in(jax.random.key(seed), number)
            params[name] = _matrix(key, leaf.shape, leaf.dtype)
        elif matrix := like.get(name.replace(".scale", ".weight")):
            params[name] = jnp.full(leaf.shape, matrix.shape[-1] ** -0.5 / _INT8_DEVIATION, "f4")
        else:
            params[name] = jnp.ones(leaf.shape, leaf.dtype)
    return shapes.with_params(params, version=seed)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _matrix(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    uniform = jax.random.uniform(key, shape, minval=-1, maxval=1)
    scaled = jnp.rint(127 * uniform) if dtype == jnp.int8 else uniform * (3 / shape[-1]) ** 0.5
    return scaled.astype(dtype)
