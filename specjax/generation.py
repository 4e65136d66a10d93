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
from specjax.log import RoundInfo
from specjax.manifest import Manifest
from specjax.processing import LogitsProcessor
from specjax.profiling import Profile, timed_step
from specjax.programs import Programs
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
_LOG_ROUNDS = 256  # the loop hands its acceptance log to the host at least this often


def generate(
    target: Model,
    prompts: Prompt | Iterable[Prompt],
    *,
    draft: Model | Drafter | None = None,
    k: int | Sequence[int] = 4,
    rule: str | AcceptanceRule = "token",
    layout: str = "replay_frontier",
    processors: Sequence[LogitsProcessor] = (),
    draft_processors: Sequence[LogitsProcessor] | None = None,
    max_new_tokens: int | Sequence[int] = 128,
    temperature: float | Sequence[float] = 0.0,
    seed: int | Sequence[int] = 0,
    chat: bool = True,
    batch_size: int = 8,
    profile: bool = False,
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
        layout: "replay_frontier", or "retained_frontier", which gives the same tokens with one
            more target pass a round.
        processors: `LogitsProcessor`s for the target, in order. The temperature comes after them.
        draft_processors: The drafter's, where they are not the target's.
        max_new_tokens: The budget. The end of the target's context cuts it short.
        temperature: 0 is greedy. The checkpoint's own sampling defaults are not applied.
        seed: Prompt i gets a stream of its own from this and i. With a list, each prompt gets the
            tokens that it would get alone with its seed.
        chat: Whether strings go through the checkpoint's chat template, if it has one.
        batch_size: The rows in flight. It changes the speed and the memory, not the tokens.
        profile: Whether to time drafting, verifying and the rest apart, in `stats.profile`. The
            host then waits for each stage, which is slower.

    Raises:
        ValueError: For a bad prompt or setting, or a draft with another token mapping.
        FloatingPointError: If the target's logits are NaN where a token was to be drawn.
    """
    options = Options(
        k=k, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed, chat=chat
    )
    requests = make_requests(checked_target(target).card, prompts, options)
    decoder = Decoder(
        target,
        draft=draft,
        k=max((request.k for request in requests), default=0),
        rule=rule,
        layout=layout,
        processors=processors,
        draft_processors=draft_processors,
    )
    batches = run(decoder, requests, batch_size, profile=profile)
    return [result for batch in batches for result in batch]


def run(
    decoder: Decoder,
    requests: Sequence[Request],
    batch_size: int,
    *,
    profile: bool = False,
    on_round: Callable[[State], None] | None = None,
) -> Iterator[list[Result]]:
    """Yields each batch's results. With `on_round`, the loop returns to the host every round."""
    size = min(integer("batch_size", batch_size, minimum=1), max(1, len(requests)))
    programs = Programs(decoder)

    def advance(state: State) -> tuple[State, RoundInfo, bool]:
        if profile:
            state, info = timed_step(programs, state)
            infos = jax.tree.map(lambda x: np.asarray(x)[None], info)
            return state, infos, programs.call(_fits, state)
        limit = np.int32(1 if on_round else _LOG_ROUNDS)
        state, infos, done, has_room = programs.call(_loop, state, limit)
        rounds = int(done)
        return state, jax.tree.map(lambda x: x[:rounds], jax.device_get(infos)), has_room

    for first in range(0, len(requests), size):
        batch = requests[first : first + size]
        padded = [*batch, *[_EMPTY_ROW] * (size - len(batch))]
        longest = max(len(request.tokens) for request in batch)
        capacity = capacity_for(decoder, longest + max(FIRST_ROOM, decoder.k + 1))

        began, logs = time.perf_counter(), []
        programs.reset_clocks()
        state = programs.call(start, lay_out(decoder, padded, capacity))
        manifests = Manifest.of(decoder, state)[: len(batch)]
        while Status.RUNNING in np.asarray(state.status):
            state, infos, has_room = advance(state)
            state.raise_on_bad_logits(first)
            logs.append(infos)
            if on_round:
                on_round(state)
            while not has_room:
                capacity = capacity_for(decoder, 2 * capacity)
                state = _grow(decoder, state, lay_out(decoder, padded, capacity))
                has_room = _fits(decoder, state)
        timing = {
            "seconds": time.perf_counter() - began - programs.compile_seconds,
            "compile_seconds": programs.compile_seconds,
            "profile": Profile.of(programs.seconds) if profile else None,
        }
        log = jax.tree.map(lambda *parts: np.concatenate(parts), *logs) if logs else None
        yield collect(decoder, state, log, manifests, timing)


@functools.partial(jax.jit, donate_argnames="state")
def _loop(
    decoder: Decoder, state: State, limit: Int[Array, ""]
) -> tuple[State, RoundInfo, Int[Array, ""], Bool[Array, ""]]:
    """Steps until all rows finish, `limit` rounds are done, or the next round might not fit."""

    def going(carry: tuple[State, RoundInfo, Array]) -> Bool[Array, ""]:
        state, _, done = carry
        return state.running.any() & _fits(decoder, state) & (done < limit)

    def advance(carry: tuple[State, RoundInfo, Array]) -> tuple[State, RoundInfo, Array]:
        state, infos, done = carry
        state, info = step(decoder, state)
        return state, jax.tree.map(lambda log, new: log.at[done].set(new), infos, info), done + 1

    rounds = min(_LOG_ROUNDS, state.tokens.shape[1])
    _, one = jax.eval_shape(step, decoder, state)
    infos = jax.tree.map(lambda like: jnp.zeros((rounds, *like.shape), like.dtype), one)
    state, infos, done = lax.while_loop(going, advance, (state, infos, jnp.int32(0)))
    return state, infos, done, _fits(decoder, state)


@jax.jit
def _fits(decoder: Decoder, state: State) -> Any:
    """Whether the next round has room in every row, however many drafts it accepts."""
    needed = state.length + jnp.minimum(decoder.k + 1, state.remaining)
    return (needed <= state.tokens.shape[1]).all()


def _grow(decoder: Decoder, state: State, larger: Rows) -> State:
    """Pads every leaf with zeros, to the shape it would have if the state had begun as `larger`."""

    def pad(leaf: Array, like: jax.ShapeDtypeStruct) -> Array:
        widths = [(0, new - old) for old, new in zip(leaf.shape, like.shape, strict=True)]
        return leaf if leaf.shape == like.shape else jnp.pad(leaf, widths)

    return jax.tree.map(pad, state, jax.eval_shape(start, decoder, larger))
