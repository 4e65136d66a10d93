"""Functions of a model and some rows, run on each device's share of both.

Rows are independent, so replicas exchange nothing, and the shards of a model exchange only what
`layers.Linear` asks for. No compiler has to guess a partition, and kernels need no rule for one.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from specjax_models.devices.forking import require_unforked
from specjax_models.devices.mesh import MODEL, Placement, is_per_device
from specjax_models.nn.kv_cache import KVCache
from specjax_models.nn.layers import Linear

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tree = TypeVar("_Tree")


def per_device(function: _Function) -> _Function:
    """Puts `function(owner, *rows)` under `shard_map`, if `owner.backend` has a mesh.

    Each array of `rows` and of the result has the row as its first axis.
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

        def own(shares: dict[int, Any]) -> tuple[dict[int, Any], dict[int, Any]]:
            own_leaves = (shares.get(*at) for at in enumerate(leaves))
            owner, rows, named = jax.tree.unflatten(structure, own_leaves)
            result = function(owner, *rows, **named)
            found.append(jax.tree.structure(result))
            # `shard_map` wants the result's specs beforehand, so its leaves are sorted by them.
            groups: tuple[dict[int, Any], dict[int, Any]] = ({}, {})
            for i, (leaf, spec) in enumerate(
                zip(jax.tree.leaves(result), specs_of(result, None), strict=True)
            ):
                groups[MODEL in spec][i] = leaf
            return groups

        whole, by_heads = jax.shard_map(
            own,
            mesh=placement.mesh,
            in_specs=({i: specs[i] for i in arrays},),
            out_specs=(P(axis), P(axis, None, placement.heads_axis)),
            check_vma=False,
        )(arrays)
        return jax.tree.unflatten(found[-1], (x for _, x in sorted((whole | by_heads).items())))

    return cast(_Function, spread)


def pinned(rows: _Tree, placement: Placement) -> _Tree:
    """The tree laid out as `per_device` would hand it on."""
    if placement.mesh is None or is_per_device():
        return rows
    placement.require_context()
    leaves, structure = jax.tree.flatten(rows)
    shardings = [placement.sharding(*s) for s in specs_of(rows, placement.rows(len(leaves[0])))]
    return jax.tree.unflatten(structure, jax.lax.with_sharding_constraint(leaves, shardings))


def put_on_mesh(rows: _Tree, placement: Placement) -> _Tree:
    """`pinned` for arrays on the host. No device is sent more than its share."""
    leaves, structure = jax.tree.flatten(rows)
    specs = specs_of(rows, placement.rows(len(leaves[0])))
    shares = (placement.put(leaf, *spec) for leaf, spec in zip(leaves, specs, strict=True))
    return jax.tree.unflatten(structure, shares)


def specs_of(tree: Any, rows: str | None) -> list[P]:
    """For each leaf. Matrices and caches know their own cuts, and first axes lie along `rows`."""

    def of(node: Any) -> list[P]:
        leaves = jax.tree.leaves(node)
        if isinstance(node, Linear):
            return [P(None, *node.cut.axes[: np.ndim(leaf) - 1]) for leaf in leaves]
        is_split = isinstance(node, KVCache) and node.is_split
        first = P() if rows is None else P(rows)
        return [P(rows, None, MODEL) if is_split and np.ndim(x) == 5 else first for x in leaves]

    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Linear | KVCache))
    return [spec for node in nodes for spec in of(node)]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)
