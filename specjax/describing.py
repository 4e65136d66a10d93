"""A plug-in as one line of text, which is the same in every process."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np

from specjax_models import Model
from specjax_models.identity import array_digest, tree_digest


def describe(value: Any) -> str:
    """The class's name and its fields. Arrays appear as digests, and code appears by name alone.

    Modules are left out, because a script's is `__main__` in one process and not in the next.
    """
    name = type(value).__name__
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.shape == () and isinstance(value.dtype, np.dtype):
            return repr(value.item())
        return f"{value.dtype}{list(value.shape)}#{array_digest(value)}"
    if isinstance(value, Model):
        return "<model>"  # its weights have fields of their own in the manifest
    if isinstance(value, functools.partial):
        return f"partial{describe([value.func, value.args, value.keywords])}"
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if dataclasses.is_dataclass(value):
        fields = (f"{f.name}={describe(getattr(value, f.name))}" for f in dataclasses.fields(value))
        return f"{name}({', '.join(fields)})"
    if isinstance(value, Mapping):
        return describe({f"{describe(key)}: {describe(item)}" for key, item in value.items()})
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(describe, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(describe, value))}]"
    if value is not None and not jax.tree_util.all_leaves([value]):
        return f"{name}#{tree_digest(value)}"
    return repr(value) if isinstance(value, str) else re.sub(r" at 0x\w+", "", repr(value))


def models_in(tree: Any) -> list[Model]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Model))
    return [leaf for leaf in leaves if isinstance(leaf, Model)]
