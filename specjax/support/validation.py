"""Checks on the numbers that users pass in, and on the arrays that their plug-ins give."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

MAX_K = 256
MAX_SEED = 2**64 - 1


def plain(value: Any) -> Any:
    """Arrays as Python numbers and lists."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def integer(name: str, value: Any, *, minimum: int = 0, maximum: int | None = None) -> int:
    value = plain(value)
    if is_integer(value) and minimum <= value and (maximum is None or value <= maximum):
        return int(value)
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise ValueError(f"{name} must be an integer {bounds}, not {value!r:.60}")


def real(name: str, value: Any, *, minimum: float = 0, maximum: float) -> float:
    value = plain(value)
    if (is_integer(value) or isinstance(value, float)) and minimum <= value <= maximum:
        return float(value)
    raise ValueError(f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r:.60}")


def check_shapes(plug_in: str, record: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if (array := getattr(record, name)) is not None and np.shape(array) != shape:
            raise ValueError(f"the {plug_in} gave {name} of shape {np.shape(array)}, not {shape}")


def check_rows(plug_in: str, state: Any, batch: int) -> None:
    for leaf in jax.tree.leaves(state):
        if np.shape(leaf)[:1] != (batch,):
            raise ValueError(
                f"the state of {plug_in} has a leaf of shape {np.shape(leaf)}; each leaf's first "
                f"axis must be the batch, here {batch}"
            )
