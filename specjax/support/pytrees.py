"""This module has small operations on pytrees of arrays, such as a plug-in's state."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool


def where_rows(rows: Bool[Array, " batch"], new: Any, old: Any) -> Any:
    """Returns a pytree that has `new` in the rows that are True, and `old` in the others."""

    def select(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(rows, range(1, old.ndim)), new.astype(old.dtype), old)

    return jax.tree.map(select, new, old)


def is_traced(tree: Any) -> bool:
    """Returns whether any leaf is a tracer, as inside `jax.jit`, so that its values are unknown."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
