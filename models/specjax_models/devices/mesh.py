"""Where arrays lie on a mesh: rows over its "data" axis, and weights over its "model" axis."""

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
    """A model's weights are cut into `shards`. Its attention is too, if `splits_heads`."""

    mesh: Mesh | None = None
    shards: int = 1
    splits_heads: bool = False
    splits_rows: bool = True

    @classmethod
    def on(cls, mesh: Mesh | None, *, replicate: bool = True) -> Self:
        """The mesh's axes become Auto ones, whatever they were."""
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
        """Those that the rows are spread over."""
        return self.mesh.shape.get(DATA, 1) if self.mesh is not None and self.splits_rows else 1

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def heads_axis(self) -> str | None:
        """The one that any model's cache may be split over."""
        return MODEL if self.mesh is not None and MODEL in self.mesh.shape else None

    def rows(self, batch: int) -> str | None:
        """The axis that so many rows lie along. Each replica has all of them if it cannot share."""
        return DATA if self.replicas > 1 and batch % self.replicas == 0 else None

    def sharding(self, *axes: str | None) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, P(*axes))

    def put(self, tree: _Tree, *axes: str | None) -> _Tree:
        """Arrays on the mesh. One that is not there yet must be the same in every process."""

        def one(leaf: Any) -> Any:
            sharding = self.sharding(*axes)
            if self.holds(leaf) or (isinstance(leaf, jax.Array) and sharding.is_fully_addressable):
                return jax.device_put(leaf, sharding)
            values = np.asarray(leaf)  # `device_put` would send them to the other hosts to compare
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
        require_unforked()
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def require_context(self) -> None:
        found = jax.sharding.get_abstract_mesh()
        if self.mesh is not None and not found.empty and found != self.mesh.abstract_mesh:
            raise ValueError(
                f"jax.set_mesh has set {found}, under which JAX cannot use this model's arrays; "
                "set none, or model.mesh, which has Auto axes"
            )


def is_per_device() -> bool:
    """Whether this is traced under `shard_map`, where an array is one device's share."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def to_host(tree: Any) -> Any:
    """`jax.device_get`. If other processes hold a part of the tree, they must all call it."""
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
