"""This module runs a model's methods under `shard_map`, on each device's weights and rows.

Rows are independent, so data-parallel replicas exchange nothing, and the shards of a model exchange
only what `layers.Linear` asks for. The compiler need not guess a partition, and kernels need no
partitioning rule.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from specjax_models.contract.cache import BaseCache, split_axes
from specjax_models.devices.forking import require_unforked
from specjax_models.devices.mesh import MODEL, Placement, is_per_device
from specjax_models.nn.layers import Linear

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tree = TypeVar("_Tree")

_SPLITTABLE = (None, *range(1, 8))  # the axes of a result that may be split along "model"


def per_device(function: _Function) -> _Function:
    """Decorates `function(owner, *rows)` to run under `shard_map` if `owner.backend` has a mesh.

    `owner` is a model, or a pytree of models such as a `Decoder`. Each array of the other arguments
    and of the result must have the row as its first axis.
    """

    @functools.wraps(function)
    def spread(owner: Any, *rows: Any, **named: Any) -> Any:
        require_unforked()
        placement: Placement = owner.backend.placement
        if placement.mesh is None or is_per_device():
            return function(owner, *rows, **named)
        placement.require_context()
        sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves((rows, named)) if _is_array(leaf)}
        axis = placement.rows(*sizes.pop()) if len(sizes) == 1 and () not in sizes else None
        leaves, structure = jax.tree.flatten((owner, rows, named))
        specs = [*specs_of(owner, None), *specs_of((rows, named), axis)]
        arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}
        found = []

        def own(shares: dict[int, Any]) -> list[dict[int, Any]]:
            own_leaves = (shares.get(*at) for at in enumerate(leaves))
            owner, rows, named = jax.tree.unflatten(structure, own_leaves)
            result = function(owner, *rows, **named)
            found.append(jax.tree.structure(result))
            # `shard_map` needs `out_specs` before the result's structure is known. So the leaves
            # go into groups with fixed specs, by which of their axes is split.
            groups: list[dict[int, Any]] = [{} for _ in _SPLITTABLE]
            splits = zip(jax.tree.leaves(result), split_axes(result), strict=True)
            for i, (leaf, split) in enumerate(splits):
                groups[_SPLITTABLE.index(split)][i] = leaf
            return groups

        groups = jax.shard_map(
            own,
            mesh=placement.mesh,
            in_specs=({i: specs[i] for i in arrays},),
            out_specs=[_spec(axis, split, placement.heads_axis) for split in _SPLITTABLE],
            check_vma=False,
        )(arrays)
        results = {i: leaf for group in groups for i, leaf in group.items()}
        return jax.tree.unflatten(found[-1], (results[i] for i in range(len(results))))

    return cast(_Function, spread)


def pinned(rows: _Tree, placement: Placement) -> _Tree:
    """Returns a tree of per-row arrays, constrained to the sharding that `per_device` gives them.

    Rows are split along the mesh's "data" axis, and what a cache names in `split_axes` along its
    "model" axis. A jitted function pins its result so that the next call gets the same sharding,
    and compiles nothing. Without a mesh, or under `shard_map`, the tree is returned as it is.
    """
    if placement.mesh is None or is_per_device():
        return rows
    placement.require_context()
    leaves, structure = jax.tree.flatten(rows)
    shardings = [placement.sharding(*s) for s in specs_of(rows, placement.rows(len(leaves[0])))]
    return jax.tree.unflatten(structure, jax.lax.with_sharding_constraint(leaves, shardings))


def put_on_mesh(rows: _Tree, placement: Placement) -> _Tree:
    """Sends a tree of per-row host arrays to the mesh, with the sharding that `pinned` gives.

    No device is sent more than its own shard.
    """
    leaves, structure = jax.tree.flatten(rows)
    specs = specs_of(rows, placement.rows(len(leaves[0])))
    shares = (placement.put(leaf, *spec) for leaf, spec in zip(leaves, specs, strict=True))
    return jax.tree.unflatten(structure, shares)


def specs_of(tree: Any, rows: str | None) -> list[P]:
    """Returns the `PartitionSpec` of each leaf of `tree`, in order.

    A `Linear` is split as its `cut` says, and a cache as its `split_axes` say. The first axis of
    every leaf outside a `Linear` is split along the mesh axis `rows`, unless that is None.
    """

    def of(node: Any) -> list[P]:
        leaves = jax.tree.leaves(node)
        if isinstance(node, Linear):
            return [P(*node.cut.axes(np.ndim(leaf))) for leaf in leaves]
        return [_spec(rows, split, MODEL) for split in split_axes(node)]

    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Linear | BaseCache))
    return [spec for node in nodes for spec in of(node)]


def _spec(rows: str | None, split: int | None, along: str | None) -> P:
    """Returns the spec of a per-row array whose axis `split`, if any, lies `along` a mesh axis."""
    if split is None:
        return P() if rows is None else P(rows)
    return P(rows, *[None] * (split - 1), along)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)
