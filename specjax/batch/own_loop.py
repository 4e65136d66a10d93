"""This module defines `init` and `admit`, which serve a loop around `step` that a user writes."""

from collections.abc import Iterable, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key, UInt32

from specjax.batch.admission import Places, grow, place_in_copy
from specjax.batch.device_memory import available_bytes
from specjax.batch.footprint import BatchShape, footprint
from specjax.batch.prefill import Rows, capacity_for, lay_out, start, with_fingerprint
from specjax.core import State
from specjax.core.tariff import Tariff
from specjax.decoder.compatibility import require_same_weights
from specjax.decoder.decoder import Decoder, checked_decoder
from specjax.decoder.pricing import tariff_for
from specjax.inputs.chat import TemplateKwargs, Tools
from specjax.inputs.keywords import Sampling
from specjax.inputs.prompts import Prompt
from specjax.inputs.requests import requests_of_call
from specjax.sampling.settings import OPTIONAL, Request, Shapes, shapes_for
from specjax.support.pytrees import is_traced
from specjax.support.validation import integer
from specjax_models import to_host

#: One JAX key or one for each prompt, either typed or as raw Threefry data.
Keys = Key[Array, "*prompts"] | UInt32[Array, "*prompts 2"]


def init(
    decoder: Decoder,
    prompts: Prompt | Iterable[Prompt],
    key: Keys,
    *,
    max_new_tokens: int | Sequence[int] = 128,
    temperature: float | Sequence[float] = 0.0,
    chat: bool = True,
    chat_template_kwargs: TemplateKwargs = None,
    tools: Tools = None,
    **sampling: Unpack[Sampling],
) -> State:
    """Prefills the prompts, and returns a state with one row for each and room for its budget.

    No token is emitted yet.

    The prompts and keywords are those of `generate`. With `jax.random.key(s)` for an s under
    2**32, stepping the state gives the tokens of `generate(..., seed=s)` with a row for each
    prompt. `key` may also hold one key per prompt. Outside `jit`, it raises `OutOfMemory` if the
    state would not fit.
    """
    arguments, card = locals(), checked_decoder(decoder).target.card
    if not (requests := requests_of_call("init", card, prompts, arguments)):
        raise ValueError("init needs at least one prompt")
    shapes, capacity = shapes_for(requests, reserve=True), _whole_capacity(decoder, requests)
    shape = BatchShape(rows=len(requests), capacity=capacity, prefill_rows=len(requests))
    tariff = tariff_for(decoder, len(requests))
    _require_memory(decoder, shapes, tariff, shape, key)
    return _keyed_start(decoder, requests, key, shapes, tariff, capacity)


def admit(
    decoder: Decoder,
    state: State,
    row: int,
    prompt: Prompt,
    key: Keys,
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
    optional setting needs a state that `init` made with that setting in some row. The default
    controller goes on pricing its drafts for the state's rows.
    """
    arguments = locals()
    require_same_weights(decoder, state)
    if to_host(state.running)[row := integer("row", row, maximum=len(state.length) - 1)]:
        raise ValueError(f"row {row} is still running")
    requests = requests_of_call("admit", decoder.target.card, [prompt], arguments)
    shapes = state.settings.shapes
    for name, shape in shapes_for(requests).items():
        if name not in shapes or any(map(int.__gt__, shape, shapes[name])):
            keyword = OPTIONAL[name].keyword or name
            raise ValueError(f"the state has no room for this {keyword}: give init one too")

    rows, old = state.tokens.shape
    new = max(old, _whole_capacity(decoder, requests))
    # `state` stays, so a grown one is a whole copy more on the way to the result.
    batch = BatchShape(
        rows=rows, capacity=new, prefill_rows=1, group=1, grown_from=new if new > old else 0
    )
    _require_memory(decoder, shapes, state.tariff, batch, key)
    fresh = _keyed_start(decoder, requests, key, shapes, state.tariff, new)
    state = grow(decoder, state, new)
    return place_in_copy(decoder, state, fresh, Places.padded([row], [0], [0], 1, 0))


def _whole_capacity(decoder: Decoder, requests: Sequence[Request]) -> int:
    """Returns the capacity that has room for each request's whole budget."""
    return capacity_for(decoder, max(len(r.tokens) + r.max_new_tokens for r in requests))


def _require_memory(
    decoder: Decoder, shapes: Shapes, tariff: Tariff | None, shape: BatchShape, key: Keys
) -> None:
    """Raises `OutOfMemory` if a new state of this shape would not fit, unless under `jit`."""
    probe = jax.device_put(0)  # a tracer under `jit`, even if the decoder and the key are not
    if is_traced((decoder, key, probe)) or (memory := available_bytes(decoder)) is None:
        return
    if (found := footprint(decoder, shapes, shape, tariff=tariff, with_loop=False)).peak > memory:
        what = f"a state of {shape.rows:,} x {shape.capacity:,} slots"
        raise found.refusal(what, memory, "use fewer prompts or lower max_new_tokens")


def _keyed_start(
    decoder: Decoder,
    requests: Sequence[Request],
    key: Keys,
    shapes: Shapes,
    tariff: Tariff | None,
    capacity: int,
) -> State:
    """Returns a first state that draws from `key`."""
    rows = _with_key(lay_out(decoder, requests, capacity, shapes, tariff), key)
    return with_fingerprint(decoder, start(decoder, rows))


def _with_key(rows: Rows, key: Keys) -> Rows:
    """Returns the rows with a user's key, or one key for each row, in place of their seeds."""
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
