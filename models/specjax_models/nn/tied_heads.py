"""Makes the copies of a K/V head, which several shards hold, one parameter under `jax.grad`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax_models.devices.mesh import MODEL
from specjax_models.nn.tensor_parallel import Cut

Rows = Float[Array, "rows ..."]


def tied(rows: Rows, cut: Cut) -> Rows:
    """Returns a shard's rows of a matrix or a vector, unchanged. It is called under `shard_map`.

    The gradient of a row that other shards hold too is summed over them. Each copy then gets the
    gradient that the row has on one device, and an update keeps the copies equal.
    """
    return rows if max(cut.copies) == 1 else _tied(rows, cut)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _tied(rows: Rows, cut: Cut) -> Rows:
    return rows


@_tied.defjvp
def _tied_jvp(cut: Cut, primals: tuple[Rows], tangents: tuple[Rows]) -> tuple[Rows, Rows]:
    # This is the identity with a transpose of our choice. `custom_vjp` would forbid forward mode.
    tangent = jax.lax.custom_linear_solve(
        lambda x: x,
        tangents[0],
        solve=lambda _, x: x,
        transpose_solve=lambda _, gradient: _sum_over_copies(gradient, cut),
    )
    return _tied(primals[0], cut), tangent


def _sum_over_copies(rows: Rows, cut: Cut) -> Rows:
    def summed(part: Rows, copies: int) -> Rows:
        groups = np.arange(cut.row_shards).reshape(-1, copies).tolist()
        return part if copies == 1 else jax.lax.psum(part, MODEL, axis_index_groups=groups)

    parts = jnp.split(rows, list(itertools.accumulate(cut.shares[:-1])))
    return jnp.concatenate(list(map(summed, parts, cut.copies)))
