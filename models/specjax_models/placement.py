"""Where arrays lie on a mesh: rows over its "data" axis, and weights over its "model" axis.

The compiler partitions the program, and is told the layout at each matrix product. Kernels and
updates of a cache run under `shard_map`. Without a mesh, everything here leaves its input as it is.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

DATA, MODEL = "data", "model"

_Tree = TypeVar("_Tree")


@dataclasses.dataclass(frozen=True)
class Placement:
    """A model's weights are cut into `shards`. Its attention is too, if `splits_heads`."""

    mesh: Mesh | None = None
    shards: int = 1
    splits_heads: bool = False

    @classmethod
    def on(cls, mesh: Mesh | None, *, replicate: bool = True) -> Self:
        """The mesh's axes become Auto ones, whatever they were."""
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r:.60}")
        if not mesh.axis_names or not {*mesh.axis_names} <= {DATA, MODEL}:
            raise ValueError(
                f"the mesh's axes must be named {DATA!r} and {MODEL!r}, not {mesh.axis_names}"
            )
        shards = 1 if replicate else mesh.shape.get(MODEL, 1)
        return cls(Mesh(mesh.devices, mesh.axis_names), shards)

    @property
    def replicas(self) -> int:
        """The length of the data axis."""
        return 1 if self.mesh is None else self.mesh.shape.get(DATA, 1)

    @property
    def heads(self) -> str | None:
        return MODEL if self.splits_heads else None

    def rows(self, batch: int) -> str | None:
        """The axis that so many rows lie along. Each replica has all of them if it cannot share."""
        return DATA if self.replicas > 1 and batch % self.replicas == 0 else None

    def sharding(self, *axes: str | None) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, P(*axes))

    def constrain(self, tree: _Tree, *axes: str | None) -> _Tree:
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, self.sharding(*axes))

    def by_rows(self, x: Array, last: str | None = None) -> Array:
        """`x` with its first axis over the data axis, and its last over `last`."""
        rows = [self.rows(len(x)), *[None] * (x.ndim - 2)] if x.ndim > 1 else []
        return self.constrain(x, *rows, last)

    def per_shard(self, function: Callable[..., Any], given: Any, result: Any) -> Any:
        """`function` on each device's share, by the specs of its arguments and its result."""
        if self.mesh is None:
            return function
        specs = {"in_specs": given, "out_specs": result}
        return jax.shard_map(function, mesh=self.mesh, check_vma=False, **specs)

    def put(self, tree: _Tree, *axes: str | None) -> _Tree:
        """Arrays on the mesh. One that is not there yet must be the same in every process."""

        def one(leaf: Any) -> Any:
            sharding = self.sharding(*axes)
            if self.holds(leaf) or (isinstance(leaf, jax.Array) and sharding.is_fully_addressable):
                return jax.device_put(leaf, sharding)
            values = to_host(leaf)  # `device_put` would send them to all other hosts to compare
            return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

        return tree if self.mesh is None else jax.tree.map(one, tree)

    def bring(self, tree: _Tree) -> _Tree:
        """`put` for the arrays that lie elsewhere. Those on the mesh keep their shards."""

        def one(leaf: Any) -> Any:
            is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
            return self.put(leaf) if is_array and not self.holds(leaf) else leaf

        return tree if self.mesh is None else jax.tree.map(one, tree)

    def holds(self, leaf: Any) -> bool:
        return getattr(getattr(leaf, "sharding", None), "mesh", None) == self.mesh

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """For the host's own work, in place of any mesh that the caller has set."""
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def require_context(self) -> None:
        found = jax.sharding.get_abstract_mesh()
        if self.mesh is not None and not found.empty and found != self.mesh.abstract_mesh:
            raise ValueError(
                f"jax.set_mesh has set {found}, under which JAX cannot use this model's arrays; "
                "set none, or model.mesh, which has Auto axes"
            )


def whole_on_each_device(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """For a model with no mesh, in a program that has one: no compiler can partition a kernel."""

    @functools.wraps(kernel)
    def wrapped(*arrays: Any) -> Array:
        meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
        mesh = next((each for each in meshes if not each.empty and not each.manual_axes), None)
        return Placement(mesh).per_shard(kernel, P(), P())(*arrays)

    return wrapped


def to_host(array: Any) -> np.ndarray:
    """If other processes hold a part of it, they must all call this together."""
    is_spread = isinstance(array, jax.Array) and not array.is_fully_addressable
    if is_spread and not array.is_fully_replicated:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array, order="C")
