"""Which weights a model holds, as digests that are the same on every machine.

They are provenance and not security: XXH3 tells checkpoints apart at the speed of memory.
"""

import dataclasses
import json
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xxhash

from specjax_models.contract import Model

# Saving a checkpoint again rewrites these, and they change no logit.
_VOLATILE = ("_name_or_path", "transformers_version")

# By the id of a living array: the revision that it was loaded from, and its own digest.
_origins: dict[int, str] = {}
_digests: dict[int, str] = {}


@dataclasses.dataclass(frozen=True)
class Identity:
    """`adapter` is a digest of the weights that were replaced since loading, if any were."""

    revision: str
    adapter: str | None


def identify(model: Model) -> Identity:
    """A model that no checkpoint gave is known by the digest of all its weights."""
    revision, leaves = model.card.revision, jax.tree.leaves(model)
    if revision is None:
        return Identity(tree_digest(leaves), None)
    changed = {i: leaf for i, leaf in enumerate(leaves) if _origins.get(id(leaf)) != revision}
    return Identity(
        revision, text_digest([list(changed), tree_digest(changed)]) if changed else None
    )


def checkpoint_revision(config: Mapping[str, Any], tensors: Mapping[str, str]) -> str:
    """From config.json and each stored tensor's digest. The folder and the shards play no part."""
    return text_digest([{k: v for k, v in config.items() if k not in _VOLATILE}, tensors])


def mark_as_loaded(model: Model, revision: str) -> None:
    for leaf in jax.tree.leaves(model):
        _remember(_origins, leaf, revision)


def array_digest(array: Any) -> str:
    """Of the type, the shape and the values. A JAX array is read once, since it cannot change."""
    if known := _digests.get(id(array)):
        return known
    is_key = jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)
    values = np.asarray(jax.random.key_data(array) if is_key else array, order="C")
    digest = xxhash.xxh3_128(f"{values.dtype}{values.shape}".encode())
    digest.update(values.reshape(-1).view(np.uint8).data)
    if isinstance(array, jax.Array):
        _remember(_digests, array, digest.hexdigest())
    return digest.hexdigest()


def tree_digest(tree: Any) -> str:
    return text_digest([array_digest(leaf) for leaf in jax.tree.leaves(tree)])


def text_digest(value: Any) -> str:
    """Of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _remember(table: dict[int, str], array: jax.Array, value: str) -> None:
    table[id(array)] = value
    weakref.finalize(array, table.pop, id(array), None)
