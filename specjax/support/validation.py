"""This module checks the numbers that users pass in, and the arrays that their plug-ins return."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import chex
import jax
import numpy as np

MAX_K = 256
MAX_SEED = 2**64 - 1


def plain(value: Any) -> Any:
    """Returns an array as Python numbers and lists, and any other value as it is."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def is_integer(value: Any) -> bool:
    """Returns whether a value is an integer of Python or NumPy. A bool is not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_list(value: Any) -> bool:
    """Returns whether a value is a sequence of items. A string or bytes is not."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def integer(name: str, value: Any, *, minimum: int = 0, maximum: int | None = None) -> int:
    """Returns `value` as an int, or raises a ValueError that names it if it is none in range."""
    value = plain(value)
    if is_integer(value) and minimum <= value and (maximum is None or value <= maximum):
        return int(value)
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise ValueError(f"{name} must be an integer {bounds}, not {value!r:.60}")


def real(name: str, value: Any, *, minimum: float = 0, maximum: float) -> float:
    """Returns `value` as a float, or raises a ValueError that names it if it is none in range."""
    value = plain(value)
    if (is_integer(value) or isinstance(value, float)) and minimum <= value <= maximum:
        return float(value)
    raise ValueError(f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r:.60}")


def check_shapes(
    plug_in: str, arrays: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Raises ValueError if an array that a plug-in returned has another shape. None is allowed."""
    for name, shape in shapes.items():
        try:
            if arrays[name] is not None:
                chex.assert_shape([arrays[name]], [shape])
        except AssertionError as error:
            found = np.shape(arrays[name])
            raise ValueError(f"{plug_in} gave {name} of shape {found}, not {shape}") from error


def check_rows(plug_in: str, state: Any, batch: int) -> None:
    """Raises ValueError unless every leaf of a plug-in's state has the batch as its first axis."""
    try:
        chex.assert_tree_shape_prefix(state, (batch,))
    except AssertionError as error:
        raise ValueError(
            f"the state of {plug_in} has leaves of shapes {jax.tree.map(np.shape, state)!s:.200}; "
            f"each leaf's first axis must be the batch, here {batch}"
        ) from error
