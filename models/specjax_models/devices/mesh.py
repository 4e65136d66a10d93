"""This module places arrays on a mesh: rows along its "data" axis, and weights along "model"."""

import contextlib
import dataclasses
from typing import Any, Self, TypeVar, cast

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from specjax_models.devices.forking import require_unforked

DATA, MODEL = "data", "model"

_Tree = TypeVar("_Tree")


@dataclasses.dataclass(frozen=True)
class Placement:
    """A `Placement` says how a model and its rows are spread over a mesh.

    Without a mesh, its methods leave arrays as they are.

    Attributes:
        mesh: The mesh, or None for one device.
        shards: The number of parts into which the weights are split along the "model" axis.
        splits_heads: Whether attention and the cache are split too, by heads.
        splits_rows: Whether a batch's rows are split along the "data" axis.
    """

    mesh: Mesh | None = None
    shards: int = 1
    splits_heads: bool = False
    splits_rows: bool = True

    @classmethod
    def on(cls, mesh: Mesh | None, *, replicate: bool = True) -> Self:
        """Checks a user's mesh, and returns the placement on a copy of it whose axes are all Auto.

        With `replicate`, every device holds the weights whole.
        """
        require_unforked()
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r:.60}")
        if not mesh.axis_names or not {*mesh.axis_names} <= {DATA, MODEL}:
            raise ValueError(
                f"the mesh's axes must be named {DATA!r} and {MODEL!r}, not {mesh.axis_names}"
            )
        if not mesh.local_devices:
            raise ValueError(
                f"the mesh has no device of process {jax.process_index()}; give it some of "
                "jax.local_devices(), or all of jax.devices()"
            )
        shards = 1 if replicate else mesh.shape.get(MODEL, 1)
        auto = (AxisType.Auto,) * len(mesh.axis_names)
        return cls(Mesh(mesh.devices, mesh.axis_names, auto), shards)

    @property
    def replicas(self) -> int:
        """Returns the number of data-parallel replicas that a batch's rows are split over."""
        return self.mesh.shape.get(DATA, 1) if self.mesh is not None and self.splits_rows else 1

    @property
    def spans_processes(self) -> bool:
        """Returns whether the mesh has devices of several processes."""
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def heads_axis(self) -> str | None:
        """Returns the mesh axis along which a cache's heads may be split, if there is one."""
        return MODEL if self.mesh is not None and MODEL in self.mesh.shape else None

    def rows(self, batch: int) -> str | None:
        """Returns the mesh axis along which `batch` rows are split, or None if they are not split.

        If the number of replicas does not divide `batch`, every replica holds all the rows.
        """
        return DATA if self.replicas > 1 and batch % self.replicas == 0 else None

    def sharding(self, *axes: str | None) -> NamedSharding:
        """Returns the sharding that splits an array's leading axes along these axes of the mesh."""
        assert self.mesh is not None
        return NamedSharding(self.mesh, P(*axes))

    def put(self, tree: _Tree, *axes: str | None) -> _Tree:
        """Returns `tree` with every leaf on the mesh, sharded along `axes`.

        A leaf that is not on the mesh yet must have the same value in every process.
        """

        def one(leaf: Any) -> Any:
            sharding = self.sharding(*axes)
            if self.holds(leaf) or (isinstance(leaf, jax.Array) and sharding.is_fully_addressable):
                return jax.device_put(leaf, sharding)
            values = np.asarray(leaf)  # `device_put` would send them to the other hosts to compare
            return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

        return tree if self.mesh is None else jax.tree.map(one, tree)

    def bring(self, tree: _Tree) -> _Tree:
        """Returns `tree` with its arrays on the mesh. Those that were elsewhere are replicated.

        Arrays that are on the mesh already keep their sharding.
        """

        def one(leaf: Any) -> Any:
            is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
            return self.put(leaf) if is_array and not self.holds(leaf) else leaf

        return tree if self.mesh is None else jax.tree.map(one, tree)

    def holds(self, leaf: Any) -> bool:
        """Returns whether `leaf` is an array on this mesh."""
        return getattr(getattr(leaf, "sharding", None), "mesh", None) == self.mesh

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context manager that sets this mesh, in place of any that the caller set."""
        require_unforked()
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def require_context(self) -> None:
        """Raises ValueError if `jax.set_mesh` has set a mesh other than this one."""
        found = jax.sharding.get_abstract_mesh()
        if self.mesh is not None and not found.empty and found != self.mesh.abstract_mesh:
            raise ValueError(
                f"jax.set_mesh has set {found}, under which JAX cannot use this model's arrays; "
                "set none, or model.mesh, which has Auto axes"
            )


def is_per_device() -> bool:
    """Returns whether the caller is traced under `shard_map`, where arrays are single shards."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def to_host(tree: Any) -> Any:
    """Returns `tree` as NumPy arrays, like `jax.device_get`, even if it spans several processes.

    If other processes hold a part of the tree, they must all make this call.
    """
    leaves, structure = jax.tree.flatten(tree)
    spread = {
        i: x
        for i, x in enumerate(leaves)
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)
    }
    if spread:
        mesh = cast(NamedSharding, next(iter(spread.values())).sharding).mesh
        spread = jax.jit(_identity, out_shardings=NamedSharding(mesh, P()))(spread)
    return jax.device_get(
        jax.tree.unflatten(structure, (spread.get(*at) for at in enumerate(leaves)))
    )


def _identity(tree: _Tree) -> _Tree:
    return tree
