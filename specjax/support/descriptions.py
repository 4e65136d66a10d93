"""This module describes a plug-in as one line of text, which is the same in every process."""

import dataclasses
import functools
import inspect
import re
import types
from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np

from specjax_models import Model
from specjax_models.contract.digests import array_digest, tree_digest

_MAX_DEPTH = 12  # which also ends a cycle


def describe(value: Any, depth: int = 0) -> str:
    """Returns a value's class and fields as text, with arrays as digests and code by name alone.

    Modules are left out, because a script's is `__main__` in one process and not in the next.
    """

    def inner(item: Any) -> str:
        return describe(item, depth + 1)

    def call(name: str, fields: Mapping[str, Any]) -> str:
        return f"{name}({', '.join(f'{key}={inner(item)}' for key, item in fields.items())})"

    name = type(value).__name__
    if depth > _MAX_DEPTH:
        return name
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.shape == () and isinstance(value.dtype, np.dtype):
            return repr(value.item())
        return f"{value.dtype}{list(value.shape)}#{array_digest(value)}"
    if isinstance(value, Model):
        return "<model>"  # its weights have fields of their own in the manifest
    if callable(own := getattr(value, "weights_description", None)) and not inspect.isclass(value):
        return call(own(), {"tree": value.tree})
    if isinstance(value, functools.partial):
        return f"partial{inner([value.func, value.args, value.keywords])}"
    if isinstance(value, types.ModuleType) or (callable(value) and hasattr(value, "__name__")):
        bound = _bound_values(value)
        return call(value.__name__, bound) if bound else value.__name__
    if dataclasses.is_dataclass(value):
        return call(name, {f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{inner(k)}: {inner(v)}' for k, v in value.items()))}}}"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(inner, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inner, value))}]"
    if value is not None and not jax.tree_util.all_leaves([value]):
        return f"{name}#{tree_digest(value)}"
    if type(value).__repr__ is object.__repr__:
        fields = getattr(value, "__dict__", {})
        return call(name, {key: item for key, item in fields.items() if not key.startswith("_")})
    return repr(value) if isinstance(value, str) else re.sub(r" at 0x\w+", "", repr(value))


def _bound_values(function: Any) -> dict[str, Any]:
    """Returns a function's defaults and closed-over values, or a method's object.

    Those of a library's functions are left out, because they may change between versions.
    """
    if isinstance(function, types.MethodType):
        return {"self": function.__self__}
    function = inspect.unwrap(function) if callable(function) else function
    if not isinstance(function, types.FunctionType):
        return {}
    if (function.__module__ or "").partition(".")[0] in ("jax", "flax", "numpy", "specjax"):
        return {}
    parameters = inspect.signature(function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    return {**defaults, **inspect.getclosurevars(function).nonlocals}


def models_in(tree: Any) -> list[Model]:
    """Returns the models inside a pytree, such as a drafter, in order."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Model))
    return [leaf for leaf in leaves if isinstance(leaf, Model)]
