"""This module runs a model's layers in order: in loops over stacks, or else unrolled.

Where the weights are `Unstacked`, each kind of layer is traced once, as a jitted function of one
layer's arrays. The compiler inlines its calls, and finds the layer's index to be a constant.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from specjax_models.contract.stacks import has_unstacked, one_layer
from specjax_models.nn.decoder_layer import DecoderLayer, Layers
from specjax_models.nn.kinds import Part, Parts
from specjax_models.nn.layers import Layer

_Carry = TypeVar("_Carry")
_Modules = TypeVar("_Modules")


def run_layers(
    body: Callable[[DecoderLayer, Parts, Layer, _Carry], _Carry],
    layers: Layers,
    count: int | None,
    carry: _Carry,
) -> _Carry:
    """Folds `body(kind, parts, index, carry)` over the first `count` layers, or over all."""
    kinds = layers.kinds[:count]
    if not has_unstacked(layers):

        def looped(like: int, index: Layer, carry: _Carry) -> _Carry:
            return body(kinds[like], layers.parts(index, like), index, carry)

        return _in_loops(looped, [kinds.index(kind) for kind in kinds], 0, carry)

    @functools.partial(jax.jit, static_argnums=0)
    def once(kind: DecoderLayer, modules: dict[str, Any], index: Layer, carry: _Carry) -> _Carry:
        return body(kind, {role: Part(own, 0) for role, own in modules.items()}, index, carry)

    for index, kind in enumerate(kinds):
        parts = layers.parts(index).items()
        modules = {role: one_layer(part.module, int(part.place)) for role, part in parts}
        carry = once(kind, modules, np.int32(index), carry)
    return carry


def run_like_layers(
    body: Callable[[_Modules, Layer, Layer, _Carry], _Carry],
    modules: _Modules,
    count: int,
    carry: _Carry,
) -> _Carry:
    """Folds `body(modules, place, index, carry)` over `count` layers that are all alike.

    `body` finds the weights of layer `index` at `place` in the stacks of the modules that it gets.
    """
    if not has_unstacked(modules):
        return lax.fori_loop(0, count, lambda i, carry: body(modules, i, i, carry), carry)
    once = jax.jit(lambda own, index, carry: body(own, 0, index, carry))
    for index in range(count):
        carry = once(one_layer(modules, index), np.int32(index), carry)
    return carry


def _in_loops(
    body: Callable[[int, Layer, _Carry], _Carry], kinds: Sequence[int], first: Layer, carry: _Carry
) -> _Carry:
    """Folds `body(kind, index, carry)` over the layers from `first`, with a loop for what repeats.

    Gemma's pattern of five windowed layers and a global one is thus a loop within a loop.
    """
    if len(kinds) <= 1:
        return body(kinds[0], first, carry) if kinds else carry
    period, repeats = _longest_repetition(kinds)

    def one_period(turn: Layer, carry: _Carry) -> _Carry:
        return _in_loops(body, kinds[:period], first + turn * period, carry)

    carry = lax.fori_loop(0, repeats, one_period, carry) if repeats > 1 else one_period(0, carry)
    return _in_loops(body, kinds[period * repeats :], first + period * repeats, carry)


def _longest_repetition(kinds: Sequence[int]) -> tuple[int, int]:
    """Returns the length and the count of the leading pattern that spares the most loop bodies."""

    def repeats(period: int) -> int:
        count = 1
        while kinds[count * period :][:period] == kinds[:period]:
            count += 1
        return count

    period = max(range(1, len(kinds)), key=lambda period: period * (repeats(period) - 1))
    return period, repeats(period)
