"""`generate`: any number of prompts, a batch at a time, each batch in one loop on the device."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.arguments import integer
from specjax.decoder import Decoder, checked_target
from specjax.drafters import Drafter
from specjax.prompts import Prompt
from specjax.requests import Options, Request, make_requests
from specjax.results import Result, collect
from specjax.round import step
from specjax.rules import AcceptanceRule
from specjax.start import Rows, capacity_for, lay_out, start
from specjax.state import State, Status
from specjax_models import Model

# The cache starts with room for so many new tokens, and doubles when the text outgrows it. A large
# budget therefore costs neither memory nor a compilation until it is used.
FIRST_ROOM = 128

_EMPTY_ROW = Request(tokens=[0])
_UNLIMITED = np.iinfo(np.int32).max


def generate(
    target: Model,
    prompts: Prompt | Iterable[Prompt],
    *,
    draft: Model | Drafter | None = None,
    k: int | Sequence[int] = 4,
    rule: str | AcceptanceRule = "token",
    max_new_tokens: int | Sequence[int] = 128,
    temperature: float | Sequence[float] = 0.0,
    seed: int | Sequence[int] = 0,
    chat: bool = True,
    batch_size: int = 8,
) -> list[Result]:
    """Continues each prompt as the target alone would, and returns the results in their order.

    `k`, `max_new_tokens`, `temperature` and `seed` may each be a list with one value per prompt.

    Args:
        target: The model whose output is wanted.
        prompts: One prompt or several. A prompt is a string, a list of token ids (used as given)
            or a list of chat messages.
        draft: A model with the same token mapping, a `Drafter`, or None for plain decoding.
        k: The most drafts in a round. It is ignored without a draft.
        rule: "token", or an `AcceptanceRule`.
        max_new_tokens: The budget. The end of the target's context cuts it short.
        temperature: 0 is greedy. The checkpoint's own sampling defaults are not applied.
        seed: Prompt i gets a stream of its own from this and i. With a list, each prompt gets the
            tokens that it would get alone with its seed.
        chat: Whether strings go through the checkpoint's chat template, if it has one.
        batch_size: The rows in flight. It changes the speed and the memory, not the tokens.

    Raises:
        ValueError: For a bad prompt or setting, or a draft with another token mapping.
        FloatingPointError: If the target's logits are NaN where a token was to be drawn.
    """
    options = Options(
        k=k, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed, chat=chat
    )
    requests = make_requests(checked_target(target).card, prompts, options)
    decoder = Decoder(target, draft=draft, k=max((r.k for r in requests), default=0), rule=rule)
    return [result for batch in run(decoder, requests, batch_size) for result in batch]


def run(
    decoder: Decoder,
    requests: Sequence[Request],
    batch_size: int,
    on_round: Callable[[State], None] | None = None,
) -> Iterator[list[Result]]:
    """Yields each batch's results. With `on_round`, the loop returns to the host every round."""
    size = min(integer("batch_size", batch_size, minimum=1), max(1, len(requests)))
    rounds = np.int32(1 if on_round else _UNLIMITED)
    programs = _Programs(decoder)
    for first in range(0, len(requests), size):
        batch = requests[first : first + size]
        padded = [*batch, *[_EMPTY_ROW] * (size - len(batch))]
        capacity = capacity_for(decoder, max(len(r.tokens) for r in batch) + FIRST_ROOM)

        began, programs.compile_seconds = time.perf_counter(), 0.0
        state = programs.call(start, lay_out(decoder, padded, capacity))
        while Status.RUNNING in np.asarray(state.status):
            state, has_room = programs.call(_loop, state, rounds)
            _raise_on_bad_logits(state, first)
            if on_round:
                on_round(state)
            if not has_room:
                capacity = capacity_for(decoder, 2 * capacity)
                state = _grow(decoder, state, lay_out(decoder, padded, capacity))
        seconds = time.perf_counter() - began - programs.compile_seconds
        yield collect(decoder, state, seconds, programs.compile_seconds)[: len(batch)]


@functools.partial(jax.jit, donate_argnames="state")
def _loop(decoder: Decoder, state: State, rounds: Int[Array, ""]) -> tuple[State, Bool[Array, ""]]:
    """Steps until all rows finish, `rounds` are done, or the next round might not fit."""

    def has_room(state: State) -> Bool[Array, ""]:
        needed = state.length + jnp.minimum(decoder.k + 1, state.remaining)
        return (needed <= state.tokens.shape[1]).all()

    def going(carry: tuple[State, Array]) -> Bool[Array, ""]:
        state, done = carry
        return state.running.any() & has_room(state) & (done < rounds)

    def advance(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, done = carry
        return step(decoder, state)[0], done + 1

    state, _ = lax.while_loop(going, advance, (state, jnp.int32(0)))
    return state, has_room(state)


def _grow(decoder: Decoder, state: State, larger: Rows) -> State:
    """Pads every leaf with zeros, to the shape it would have if the state had begun as `larger`."""

    def pad(leaf: Array, like: jax.ShapeDtypeStruct) -> Array:
        widths = [(0, new - old) for old, new in zip(leaf.shape, like.shape, strict=True)]
        return leaf if leaf.shape == like.shape else jnp.pad(leaf, widths)

    return jax.tree.map(pad, state, jax.eval_shape(start, decoder, larger))


def _raise_on_bad_logits(state: State, first: int) -> None:
    for row in np.flatnonzero(np.asarray(state.status) == Status.BAD_LOGITS):
        raise FloatingPointError(
            f"the target's logits are NaN or infinite for prompt {first + row + 1}, in the round "
            f"after {len(state.output()[row])} new tokens"
        )


class _Programs:
    """Compiles ahead of each call, so that compiling and running can be timed apart."""

    def __init__(self, decoder: Decoder) -> None:
        self.compile_seconds = 0.0
        self._decoder = decoder
        self._compiled: dict[tuple[Any, int], jax.stages.Compiled] = {}

    def call(self, function: Any, rows: Rows | State, *rest: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:  # someone is debugging a drafter or a rule
            return function(self._decoder, rows, *rest)
        key = (function, rows.tokens.shape[1])
        if key not in self._compiled:
            began = time.perf_counter()
            self._compiled[key] = function.lower(self._decoder, rows, *rest).compile()
            self.compile_seconds += time.perf_counter() - began
        return jax.block_until_ready(self._compiled[key](self._decoder, rows, *rest))
