"""Running jitted functions from the host, with their compilation and their run timed apart."""

import collections
import functools
import time
from collections.abc import Callable
from typing import Any

import jax

from specjax import round as stages
from specjax.batch.prefill import Rows
from specjax.core.state import State
from specjax.decoder.decoder import Decoder
from specjax.support.jit_memory import make_room
from specjax_models.nn.per_device import per_device

_REALLY_COMPILED = 0.1  # seconds; a program from the cache takes far less, and no more room

decide = jax.jit(per_device(stages.decide))  # the one stage that hands on no state


@functools.cache
def in_place(stage: Callable[..., Any]) -> Any:
    """A stage of the round as a program of its own, which takes over its state's buffers."""
    return jax.jit(per_device(stage), donate_argnames="state")


class Programs:
    """Calls functions of a decoder and a state. `seconds` adds up by the function's name."""

    def __init__(self, decoder: Decoder) -> None:
        self.compile_seconds = 0.0
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._decoder = decoder.backend.placement.bring(decoder)  # once, and not at each call
        self._compiled: dict[tuple[Any, ...], jax.stages.Compiled] = {}

    def call(self, function: Any, rows: Rows | State, *rest: Any) -> Any:
        rows, rest = self._decoder.backend.placement.bring((rows, rest))
        # Around sharded weights, each program may hand on the state in shardings of its own.
        shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves((rows, rest)))
        arguments, key = (self._decoder, rows, *rest), (function, rows.tokens.shape[1], *shardings)
        debugging = jax.config.values["jax_disable_jit"]
        if not debugging and key not in self._compiled:
            began = time.perf_counter()
            self._compiled[key] = function.lower(*arguments).compile()
            if time.perf_counter() - began > _REALLY_COMPILED:
                make_room()
            self.compile_seconds += time.perf_counter() - began
        began = time.perf_counter()
        result = jax.block_until_ready((function if debugging else self._compiled[key])(*arguments))
        self.seconds[function.__name__] += time.perf_counter() - began
        return result
