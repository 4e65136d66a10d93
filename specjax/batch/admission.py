"""Putting prompts that have been read into the finished rows of a state."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int, PRNGKeyArray

from specjax.batch.compatibility import require_origin
from specjax.batch.prefill import Rows, keyed_start, lay_out, start
from specjax.core import randomness
from specjax.core.state import State, Status
from specjax.decoder.decoder import Decoder
from specjax.inputs.chat import ChatOptions, TemplateKwargs, Tools
from specjax.inputs.keywords import Sampling, checked_keywords
from specjax.inputs.prompts import Prompt
from specjax.inputs.requests import make_requests
from specjax.sampling.settings import keyword, shapes_for
from specjax.support.validation import integer
from specjax_models.devices.mesh import to_host
from specjax_models.nn.per_device import per_device, pinned

_SAMPLES = 2**31  # sample j > 0 folds this plus j into its prompt's key, far from the streams

_Numbers = Int[Array, " n"] | Int[np.ndarray, " n"]


def admit(
    decoder: Decoder,
    state: State,
    row: int,
    prompt: Prompt,
    key: PRNGKeyArray,
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    chat: bool = True,
    chat_template_kwargs: TemplateKwargs = None,
    tools: Tools = None,
    **sampling: Unpack[Sampling],
) -> State:
    """Puts a prompt into a finished row, where it gives the tokens that `init` would with `key`.

    The other rows go on unchanged, and `state` is left intact. It grows if it lacks the room. An
    optional setting needs a state that `init` made with that setting in some row.
    """
    require_origin(decoder, state)
    if to_host(state.running)[row := integer("row", row, maximum=len(state.length) - 1)]:
        raise ValueError(f"row {row} is still running")
    options = {"k": decoder.k, "max_new_tokens": max_new_tokens, "temperature": temperature}
    options |= checked_keywords("admit", sampling)
    template = ChatOptions(chat, chat_template_kwargs, tools)
    (request,) = make_requests(decoder.target.card, [prompt], options, chat=template)
    shapes = state.settings.shapes
    for name, shape in shapes_for([request]).items():
        if name not in shapes or any(map(int.__gt__, shape, shapes[name])):
            raise ValueError(f"the state has no room for this {keyword(name)}: give init one too")

    fresh = keyed_start(decoder, [request], key, shapes, least=state.tokens.shape[1])
    larger = lay_out(decoder, [request] * len(state.length), fresh.tokens.shape[1], shapes)
    return _place(
        decoder, grow(decoder, state, larger), fresh, Places.padded([row], [0], [0], 1, 0)
    )


class Places(struct.PyTreeNode):
    """Row `source[i]` of a fresh state goes to `row[i]`, as that sample of its prompt."""

    row: Int[np.ndarray, " n"]
    source: Int[np.ndarray, " n"]
    sample: Int[np.ndarray, " n"]

    @classmethod
    def padded(
        cls, rows: Sequence[int], sources: Sequence[int], samples: Sequence[int], n: int, batch: int
    ) -> Self:
        columns = (rows, batch), (sources, 0), (samples, 0)
        return cls(*(np.array([*x, *[pad] * (n - len(x))], np.int32) for x, pad in columns))


def samples_of(fresh: State, source: _Numbers, sample: _Numbers) -> State:
    """Row i is that `sample` of the prompt in row `source[i]`, with a key of its own."""
    new = jax.tree.map(lambda leaf: leaf[source], fresh)
    number = sample.astype(jnp.uint32) + np.uint32(_SAMPLES)
    own = jax.random.key_data(randomness.fold_in(randomness.wrap(new.key), number))
    return new.replace(key=jnp.where(sample[:, None] > 0, own, new.key))


def place_rows(decoder: Decoder, state: State, fresh: State, places: Places) -> State:
    new = samples_of(fresh, places.source, places.sample)
    state = jax.tree.map(lambda old, rows: old.at[places.row].set(rows, mode="drop"), state, new)
    return pinned(state, decoder.backend.placement)


_place, place = jax.jit(place_rows), jax.jit(place_rows, donate_argnames="state")


@jax.jit
def vacant(decoder: Decoder, fresh: State, batch: Array) -> State:
    """A state with as many finished rows as `batch` is long."""
    state = jax.tree.map(lambda leaf: jnp.repeat(leaf[:1], len(batch), axis=0), fresh)
    state = state.replace(status=jnp.full_like(state.status, Status.LENGTH))
    return pinned(state, decoder.backend.placement)


def grow(decoder: Decoder, state: State, larger: Rows) -> State:
    """Pads every leaf with zeros, to the shape it would have if the state had begun as `larger`.

    Processors decide the output, so where their state grows it is built again instead.
    """

    def pad(leaf: Array, like: jax.ShapeDtypeStruct) -> Array:
        widths = [(0, new - old) for old, new in zip(leaf.shape, like.shape, strict=True)]
        return leaf if leaf.shape == like.shape else jnp.pad(leaf, widths)

    def shapes(of: State) -> list[tuple[int, ...]]:
        return [leaf.shape for leaf in jax.tree.leaves((of.processors, of.draft_processors))]

    grown = jax.tree.map(pad, state, jax.eval_shape(start, decoder, larger))
    if shapes(grown) == shapes(state):
        return grown
    processors, draft_processors = _replayed(decoder, grown)
    return grown.replace(processors=processors, draft_processors=draft_processors)


@jax.jit
@per_device
def _replayed(decoder: Decoder, state: State) -> tuple[Any, Any]:
    is_output = state.history.since(state.prompt_length)
    prompts = state.replace(
        tokens=jnp.where(is_output, 0, state.tokens), length=state.prompt_length
    )
    output = jnp.where(is_output, state.tokens, -1)
    replayed = decoder.advance_processors(decoder.start_processors(prompts), output)
    return replayed.processors, replayed.draft_processors
