"""The first state: prompts laid out in rows, and read into the caches."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from specjax.batch.compatibility import checked_state, origin_of
from specjax.core import randomness
from specjax.core.context import Hidden
from specjax.core.state import State, Status, Tally
from specjax.decoder.decoder import Decoder, checked_decoder
from specjax.inputs.chat import ChatOptions, TemplateKwargs, Tools
from specjax.inputs.keywords import Sampling, checked_keywords
from specjax.inputs.prompts import Prompt
from specjax.inputs.requests import make_requests
from specjax.sampling.settings import Request, Settings, Shapes, shapes_for
from specjax.support.validation import check_rows
from specjax_models.contract.model import States, first_cache, read_in_chunks
from specjax_models.nn.per_device import per_device, pinned

MIN_CAPACITY = 256


def init(
    decoder: Decoder,
    prompts: Prompt | Iterable[Prompt],
    key: PRNGKeyArray,
    *,
    max_new_tokens: int | Sequence[int] = 128,
    temperature: float | Sequence[float] = 0.0,
    chat: bool = True,
    chat_template_kwargs: TemplateKwargs = None,
    tools: Tools = None,
    **sampling: Unpack[Sampling],
) -> State:
    """Reads the prompts into a state with one row each and room for its budget. Emits no token.

    The prompts and keywords are those of `generate`. With `jax.random.key(s)` for an s under
    2**32, stepping the state gives the tokens of `generate(..., seed=s)`. `key` may also hold one
    key per prompt.
    """
    card = checked_decoder(decoder).target.card
    options = {"k": decoder.k, "max_new_tokens": max_new_tokens, "temperature": temperature}
    options |= checked_keywords("init", sampling)
    template = ChatOptions(chat, chat_template_kwargs, tools)
    if not (requests := make_requests(card, prompts, options, chat=template)):
        raise ValueError("init needs at least one prompt")
    return keyed_start(decoder, requests, key, shapes_for(requests, reserve=True))


def keyed_start(
    decoder: Decoder, requests: Sequence[Request], key: PRNGKeyArray, shapes: Shapes, least: int = 0
) -> State:
    """A state with room for the whole budgets, and a capacity of at `least` so much."""
    longest = max(len(request.tokens) + request.max_new_tokens for request in requests)
    rows = lay_out(decoder, requests, max(least, capacity_for(decoder, longest)), shapes)
    return _with_origin(decoder, start(decoder, _with_key(rows, key)))


class Rows(struct.PyTreeNode):
    """Requests as arrays. Row i draws from `fold_in(seed[i], index[i])`."""

    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    settings: Settings
    seed: UInt32[Array, "batch 2"]
    index: Int[Array, " batch"]


def capacity_for(decoder: Decoder, tokens: int) -> int:
    """The bucket that holds so many tokens: a power of two, or the whole context.

    A tree's nodes need slots beyond the end of the text, however near that is.
    """
    spare = decoder.extent.spare
    bucket = max(MIN_CAPACITY, 1 << (tokens + spare - 1).bit_length())
    return min(bucket, decoder.target.card.context_length + spare)


def lay_out(decoder: Decoder, requests: Sequence[Request], capacity: int, shapes: Shapes) -> Rows:
    def column(values: Iterable[Any], dtype: type = np.int32) -> Any:
        return np.array(list(values), dtype)

    settings = Settings.of(requests, shapes)
    return Rows(
        tokens=column([*r.tokens, *[0] * (capacity - len(r.tokens))] for r in requests),
        length=column(len(r.tokens) for r in requests),
        settings=settings.replace(k=np.minimum(settings.k, decoder.extent.depth)),
        seed=column((divmod(r.seed, 2**32) for r in requests), np.uint32),
        index=column(r.index for r in requests),
    )


@jax.jit
@per_device
def start(decoder: Decoder, rows: Rows) -> State:
    batch = len(rows.length)

    def zeros(*shape: int) -> Int[Array, "batch ..."]:
        return jnp.zeros((batch, *shape), jnp.int32)

    state = State(
        tokens=rows.tokens,
        length=rows.length,
        prompt_length=rows.length,
        cache=first_cache(decoder.target, rows.tokens, rows.length - 1),
        frontier_logits=None,
        frontier_hidden={},
        drafter=None,
        controller=decoder.controller.init(batch),
        processors=(),
        draft_processors=(),
        settings=rows.settings,
        key=jax.random.key_data(randomness.fold_in(randomness.wrap(rows.seed), rows.index)),
        counters=zeros(len(randomness.Purpose)),
        origin=zeros(3).astype(jnp.uint32),
        stamps=jnp.tile(decoder.stamps[None, :], (batch, 1)),
        generation=zeros(),
        status=jnp.where(rows.settings.max_new_tokens > 0, zeros() + Status.RUNNING, Status.LENGTH),
        tally=Tally(zeros(), zeros(), zeros(decoder.k), zeros(decoder.k)),
    )
    check_rows("the controller", state.controller, batch)
    state = decoder.start_processors(state)
    check_rows("a processor", (state.processors, state.draft_processors), batch)
    return _read(decoder, state)


def refresh(decoder: Decoder, state: State) -> State:
    """Reads each row's text again, so that it can go on under the decoder's new weights.

    The caches and the drafter's state are made anew, and all else is kept.
    """
    checked_decoder(decoder).require_fit(checked_state(state))
    return _with_origin(decoder, _refresh(decoder, state))


def _with_origin(decoder: Decoder, state: State) -> State:
    origin = jnp.asarray(np.tile(origin_of(decoder.target), (len(state.length), 1)))
    return state.replace(origin=pinned(origin, decoder.backend.placement))


@jax.jit
@per_device
def _refresh(decoder: Decoder, state: State) -> State:
    state = state.replace(
        cache=first_cache(decoder.target, state.tokens, state.prompt_length - 1),
        stamps=jnp.broadcast_to(decoder.stamps, state.stamps.shape),
        status=jnp.where(state.status == Status.STALE, jnp.int32(Status.RUNNING), state.status),
    )
    return _read(decoder, state)


def _read(decoder: Decoder, state: State) -> State:
    """The drafter and the target read the text."""
    target, drafter, context = decoder.target, decoder.drafter, decoder.context(state)
    width = min(target.backend.prefill_width, state.tokens.shape[1])

    def absorb(own: Any, first: Int[Array, " batch"], count: Array, states: States) -> Any:
        return drafter.absorb(own, context, Hidden(first, count, states, width))

    check_rows("the drafter", own := drafter.init(context), len(state.length))
    text = (state.tokens, state.length - 1)
    cache, own = read_in_chunks(target, state.cache, *text, decoder.reads, absorb, own)
    return decoder.layout.prepare(target, state.replace(cache=cache, drafter=own), decoder.reads)


def _with_key(rows: Rows, key: PRNGKeyArray) -> Rows:
    if not isinstance(key, jax.Array):
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), not {key!r:.60}")
    data = jax.random.key_data(key)
    if data.shape == rows.seed.shape:
        return rows.replace(seed=data, index=0 * rows.index)
    if data.shape != rows.seed.shape[1:]:
        raise ValueError(
            f"key must be one Threefry key, or one for each of {len(rows.seed)} prompts"
        )
    return rows.replace(seed=jnp.broadcast_to(data, rows.seed.shape))
