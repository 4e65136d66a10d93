"""This module holds the two layouts of a weight that several layers have.

A *stack* is one array whose first axis is the layer. On a CPU a loop indexes it, so that a pass
compiles once however deep the model is. On an accelerator XLA may copy each slice of a stack before
it multiplies by it, so there the same values are `Unstacked`, as one array for each layer.

Digests and files always describe the stack, and are therefore the same in both layouts.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

import jax
import numpy as np

_Tree = TypeVar("_Tree")

_LAYER = re.compile(r"(.*)\[(\d+)\]")  # the name of one layer's array, such as "qkv.weight[3]"


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Unstacked:
    """An `Unstacked` stands for a stack, and holds it as one array of [1, ...] for each layer.

    It has the stack's shape and dtype, and can be indexed by a layer that is not traced.
    """

    arrays: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the stack."""
        return len(self), *self.arrays[0].shape[1:]

    @property
    def dtype(self) -> np.dtype:
        """Returns the dtype of the stack."""
        return self.arrays[0].dtype

    @property
    def nbytes(self) -> int:
        """Returns the bytes of all layers together."""
        return sum(array.nbytes for array in self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def __getitem__(self, layer: int) -> Any:
        return self.arrays[layer][0]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        """Returns the arrays, with the keys "[0]", "[1]" and so on."""
        return [(jax.tree_util.DictKey(f"[{i}]"), x) for i, x in enumerate(self.arrays)], None

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        """Returns the arrays."""
        return self.arrays, None

    @classmethod
    def tree_unflatten(cls, _: None, arrays: Iterable[Any]) -> Self:
        """Returns the `Unstacked` of these arrays."""
        return cls(tuple(arrays))


def is_unstacked(node: Any) -> bool:
    """Returns whether a node of a pytree is an `Unstacked`."""
    return isinstance(node, Unstacked)


def has_unstacked(tree: Any) -> bool:
    """Returns whether any weight in a pytree is held layer by layer."""
    return any(map(is_unstacked, jax.tree.leaves(tree, is_leaf=is_unstacked)))


def unstack(stacks: _Tree) -> _Tree:
    """Returns a pytree of stacks with each of them split by layer, unless it has only one."""

    def split(stack: Any) -> Any:
        if is_unstacked(stack) or stack.shape[0] == 1:
            return stack
        if isinstance(stack, jax.ShapeDtypeStruct):
            return Unstacked((stack.update(shape=(1, *stack.shape[1:])),) * stack.shape[0])
        return Unstacked(tuple(stack[i : i + 1] for i in range(len(stack))))

    return jax.tree.map(split, stacks, is_leaf=is_unstacked)


def one_layer(tree: _Tree, layer: int) -> _Tree:
    """Returns `tree` with each `Unstacked` replaced by one layer's array: a stack of one layer."""
    return jax.tree.map(
        lambda node: node.arrays[layer] if is_unstacked(node) else node, tree, is_leaf=is_unstacked
    )


def by_stack(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Returns named arrays with "w[0]", "w[1]" and so on gathered into one `Unstacked`, "w"."""
    whole, layers = {}, dict[str, dict[int, Any]]()
    for name, array in arrays.items():
        if match := _LAYER.fullmatch(name):
            layers.setdefault(match[1], {})[int(match[2])] = array
        else:
            whole[name] = array
    return whole | {
        name: Unstacked(tuple(own[i] for i in range(len(own)))) for name, own in layers.items()
    }


def stacked(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns named arrays, such as a model's `params`, as NumPy arrays in the layout of a CPU."""
    return {
        name: np.concatenate(x.arrays) if is_unstacked(x) else np.asarray(x)
        for name, x in by_stack(arrays).items()
    }


def laid_out(stacks: Mapping[str, Any], like: Iterable[str]) -> dict[str, Any]:
    """Returns named stacks in the layout of `like`, such as a model's `params`. See `stacked`.

    Raises:
        KeyError: If `like` names an array that `stacks` lacks.
    """

    def take(name: str) -> Any:
        match = _LAYER.fullmatch(name)
        return stacks[match[1]][int(match[2]) : int(match[2]) + 1] if match else stacks[name]

    return {name: take(name) for name in like}
