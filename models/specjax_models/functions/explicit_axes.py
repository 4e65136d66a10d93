"""This module handles arrays whose types carry a sharding, as on a mesh with Explicit axes.

Other arrays pass through its functions unchanged.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array


def replicated(array: Array) -> Array:
    """Returns `array` whole on every device, so that a round can index it freely."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def keeping_sharding(update: Callable[..., Array]) -> Callable[..., Array]:
    """Wraps `update` so that its result is sharded like its first argument.

    Inside `update`, the mesh's axes are Auto, so the compiler chooses the shardings.
    """

    @functools.wraps(update)
    def wrapped(*arrays: Array, **static: Any) -> Array:
        shardings = [jax.typeof(array).sharding for array in arrays]
        function = functools.partial(update, **static)
        if (mesh := next((each.mesh for each in shardings if any(each.spec)), None)) is None:
            return function(*arrays)
        is_set = not jax.sharding.get_abstract_mesh().empty
        with contextlib.nullcontext() if is_set else jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, out_sharding=shardings[0].spec)(*arrays)

    return wrapped
