"""Checks the source's jaxtyping annotations whenever the tests call an annotated function.

jaxtyping's import hook decorates every function. Its own decorator needs a general type checker,
which would slow all host code and refuse a NumPy array where `Array` is written. The decorator here
checks shapes and dtypes alone, and leaves a function that has no array annotation as it is.
"""

import contextlib
import functools
import inspect
import re
import typing

import jaxtyping
from jaxtyping import AbstractArray, AnnotationError, jaxtyped

PACKAGES = ["specjax", "specjax_models", "specjax_kernels"]


class ShapeError(AssertionError):
    """An argument or a result does not have the shape or the dtype that its annotation gives."""


def install():
    jaxtyping.jaxtyped = lambda typechecker: checked
    jaxtyping.install_import_hook(PACKAGES, None)


def checked(function):
    hints = function.__annotations__ if inspect.isfunction(function) else {}
    if not any(map(_has_array, hints.values())):
        return function
    signature = inspect.signature(function)
    variadic = {p.name for p in signature.parameters.values() if "VAR" in p.kind.name}

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        __tracebackhide__ = True
        result = function(*args, **kwargs)  # first, so that its own errors are the ones raised
        values = signature.bind(*args, **kwargs).arguments | {"return": result}
        with jaxtyped("context"):
            for name in hints:
                if name in values and name not in variadic and not _fits(values[name], hints[name]):
                    where = f"{function.__module__}.{function.__qualname__}"
                    raise ShapeError(f"{where}: {name} is not {hints[name]}")
        return result

    wrapper.__kwdefaults__ = function.__kwdefaults__
    return wrapper


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, AbstractArray)


def _has_array(hint):
    return _is_array(hint) or any(map(_has_array, typing.get_args(hint)))


def _fits(value, hint):
    """Looks inside tuples and unions. What is no array, such as None or a number, always fits."""
    parts = typing.get_args(hint)
    if typing.get_origin(hint) is tuple and isinstance(value, tuple) and len(value) == len(parts):
        return Ellipsis in parts or all(map(_fits, value, parts))
    arrays = [each for each in (hint, *parts) if _is_array(each)]
    if not arrays or not hasattr(value, "shape"):
        return True
    return any(_matches(value, each.dtype, each.dim_str) for each in arrays)


def _matches(value, dtype, axes):
    with contextlib.suppress(AnnotationError):
        return isinstance(value, _annotation(dtype, axes))
    # An axis such as "k+1" came before any "k", so it is a name of its own.
    named = re.sub(r"\w+[-+*/]\S+", lambda axis: f"n{axis[0].encode().hex()}", axes)
    return isinstance(value, _annotation(dtype, named))


@functools.cache
def _annotation(dtype, axes):
    return dtype[typing.Any, axes]
