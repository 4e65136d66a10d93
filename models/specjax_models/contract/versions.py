"""This module replaces a model's weights, and tells one version of them from another.

A model that has versions keeps a `stamp` among its leaves. A new version therefore compiles
nothing, and a round can tell on the device whether a cache is its own.
"""

import copy
import dataclasses
import numbers
import secrets
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from specjax_models.contract.card import Card

Version = int | str
Stamp = Int[Array, ""] | np.int32
UNVERSIONED = np.int32(-1)

_Tree = TypeVar("_Tree")


class Versioned(nnx.Module):
    """`Versioned` gives a module with a `card` and a `stamp` its `params` and its `version`."""

    card: Card
    stamp: Stamp

    @property
    def params(self) -> dict[str, Array]:
        """Returns the weights by name, as the back end holds them.

        The native one packs them. On a CPU, "qkv.weight" is a stack of all layers. An accelerator
        has "qkv.weight[0]", "qkv.weight[1]" and so on instead.
        """
        return {name: leaf for name, leaf in named_leaves(self).items() if name != "stamp"}

    @property
    def version(self) -> Version | None:
        """Returns the version that `with_params` gave these weights, or None."""
        return version_of(self)

    def with_params(self, params: Mapping[str, Array], *, version: Version | None = None) -> Self:
        """Returns this model with other weights, laid out like `params`.

        Nothing is copied or compiled.

        `version` is an integer or a string that names these weights. By default they get a random
        name.
        """
        require_alike(self.params, params)
        _require_shards(self.params, params)
        model = with_leaves(self, params)
        model.card, stamp = stamped(self.card, version)
        model.stamp = nnx.data(stamp)
        return model


def stamped(card: Card, version: Any) -> tuple[Card, Stamp]:
    """Returns the card and the stamp for a version. The stamp is the version as an int32 leaf.

    An integer is its own stamp. A string goes on the card, and its stamp is a negative checksum.
    None stands for a random string.
    """
    if isinstance(version, jax.core.Tracer):
        return card, jnp.asarray(version).astype(jnp.int32)
    if isinstance(version, np.ndarray | np.generic | jax.Array) and version.shape == ():
        version = version.item()
    if isinstance(version := secrets.token_hex(8) if version is None else version, str):
        stamp = -2 - zlib.crc32(version.encode(errors="surrogatepass")) % (2**31 - 1)
        return dataclasses.replace(card, version=version), np.int32(stamp)
    is_integer = isinstance(version, numbers.Integral) and not isinstance(version, bool)
    if not (is_integer and 0 <= version < 2**31):
        raise ValueError(
            f"version must be a string or an integer from 0 to {2**31 - 1}, not {version!r:.60}"
        )
    return card, np.int32(version)


def stamp_of(model: Any) -> Stamp:
    """Returns a model's version as an int32, which is -1 if it has none."""
    return getattr(model, "stamp", UNVERSIONED)


def version_of(model: Any) -> Version | None:
    """Returns a model's version, or None if it was never given one."""
    return read_stamp(model.card, stamp_of(model))


def read_stamp(card: Card, stamp: Stamp) -> Version | None:
    """Returns the version that a stamp stands for: an integer, the card's string, or None."""
    number = int(stamp)
    return number if number >= 0 else None if number == UNVERSIONED else card.version


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Returns a pytree's leaves by their paths, such as "qkv.weight", or "qkv.weight[3]"."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def with_leaves(tree: _Tree, leaves: Mapping[str, Any]) -> _Tree:
    """Returns a copy of a pytree in which the leaves with these paths are replaced."""
    return copy.copy(jax.tree.map_with_path(lambda at, leaf: leaves.get(_name(at), leaf), tree))


def require_alike(old: Any, new: Any, what: str = "params") -> None:
    """Raises ValueError unless new weights have the old ones' structure, shapes and dtypes."""
    ours, theirs = named_leaves(old), named_leaves(new)
    for name in sorted(ours.keys() ^ theirs.keys()):
        has = "lack" if name in ours else "have the unknown entry"
        raise ValueError(f"the new {what} {has} {name or 'a bare array'!r:.80}")
    for name, leaf in ours.items():
        if (found := _kind(theirs[name])) != _kind(leaf):
            raise ValueError(f"the new {name or 'array'} is {found}, and was {_kind(leaf)}")
    now, before = (cast(object, jax.tree.structure(tree)) for tree in (new, old))
    if now != before:
        raise ValueError(f"the new {what} are held as {now!s:.200}, not as {before!s:.200}")


def _require_shards(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Raises ValueError if a new weight is sharded otherwise than the old one.

    A fused matrix is stored shard by shard, so one that was cut otherwise has its rows misplaced.
    """
    for name, leaf in old.items():
        ours, theirs = _share(leaf), _share(new[name])
        if ours not in (None, np.shape(leaf)) and theirs not in (None, ours):
            raise ValueError(
                f"the new {name} lies in shards of {theirs}, and lay in shards of {ours}: "
                "params fit only a model that is sharded as theirs was"
            )


def _share(leaf: Any) -> tuple[int, ...] | None:
    """Returns the shape of the part that one device holds, or None for a traced leaf."""
    if isinstance(leaf, jax.core.Tracer):
        return None
    return leaf.sharding.shard_shape(leaf.shape) if isinstance(leaf, jax.Array) else np.shape(leaf)


def _kind(leaf: Any) -> str:
    dtype = getattr(leaf, "dtype", type(leaf).__name__)
    return f"{dtype}{list(np.shape(leaf))}"


def _name(path: Any) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return name.replace(".value.[", "[").removesuffix(".value")
