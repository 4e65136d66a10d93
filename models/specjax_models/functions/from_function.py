"""This module defines `from_function`, which checks a user's functions and wraps them."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from specjax_models.contract.card import Card
from specjax_models.contract.model import Block
from specjax_models.contract.versions import (
    UNVERSIONED,
    Version,
    named_leaves,
    require_alike,
    stamped,
)
from specjax_models.devices import backends
from specjax_models.functions.model import (
    Apply,
    Extend,
    FunctionModel,
    Functions,
    MakeCache,
    MakeState,
    Step,
    Steps,
    on_device,
)
from specjax_models.functions.recurrent import RecurrentFunctionModel
from specjax_models.functions.slots import Slots, slot_axes
from specjax_models.text.sources import as_tokenizer

DEFAULT_CONTEXT = 2**20

_ROWS, _LENGTH = 2, 256  # the shape that is traced; `generate` never pads a text to less


def from_function(
    apply: Apply,
    params: Any,
    *,
    vocab_size: int,
    tokenizer: Any = None,
    eos_ids: int | Sequence[int] | None = None,
    context_length: int | None = None,
    cache: MakeCache | None = None,
    extend: Extend | None = None,
    head: Apply | None = None,
    embed: Apply | None = None,
    name: str = "function",
    version: Version | None = None,
    state: MakeState | None = None,
    step: Step | None = None,
    steps: Steps | None = None,
) -> FunctionModel:
    """Wraps any Linen, NNX or plain JAX language model as a target or a draft model.

    Args:
        apply: `apply(params, tokens)` maps [batch, length] ids to causal [batch, length, vocab]
            logits. Without a cache, every call runs it on the whole padded text.
        params: Any pytree of arrays. They keep their sharding, and are never copied or donated.
        vocab_size: The number of logits.
        tokenizer: One of `tokenizers` or transformers, a model's `card.tokenizer`, a
            tokenizer.json, a folder or a hub id. Without one, prompts are ids and texts are empty.
        eos_ids: The tokens that end a text. By default the tokenizer's EOS, if it names one.
        context_length: The most positions that the functions may be given.
        cache: `cache(batch, capacity)` makes a pytree of zeros. Each leaf has the row as its first
            axis, and one more axis of `capacity` slots.
        extend: `extend(params, cache, tokens, slots)` gives the tokens' logits and the new cache.
            The `Slots` have their positions and their mask, and write to the cache.
        head: `head(params, features)` gives logits. With it, `apply`, `extend`, `step` and `steps`
            must return features in place of logits.
        embed: `embed(params, tokens)` is the input embedding, as wide as the features. With it and
            `head`, the model can be the target of a learned drafter.
        name: The model's name in messages and manifests.
        version: Names the weights, as in `with_params`. Without one they are identified by a
            digest, for which they are read on the host once.
        state: For a recurrent model, in place of `cache`: `state(batch)` makes the state before any
            token. It is any pytree whose leaves have the row as their first axis.
        step: `step(params, state, token)` maps [batch] ids to [batch, vocab] logits and the next
            state.
        steps: In place of `step`, for a model that reads many tokens in one pass.
            `steps(params, state, tokens, live)` maps [batch, width] ids to their logits and the
            state after the `live` ones. Those come first in each row, and there may be none.

    Returns:
        A `Model`, which also has `params`, `with_params` and a differentiable `forward`.

    Raises:
        ValueError: If a function gives the wrong shape. `specjax.check(model=...)` tests values.
    """
    functions = _checked_functions(
        apply=apply,
        head=head,
        embed=embed,
        cache=cache,
        extend=extend,
        state=state,
        step=step,
        steps=steps,
    )
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r:.60}")
    vocab_size, tokenizer = _integer("vocab_size", vocab_size, 1), as_tokenizer(tokenizer)
    own = [token for token in tokenizer.eos_ids if token < vocab_size]
    ends = own if eos_ids is None else np.ravel(eos_ids).tolist()
    context = DEFAULT_CONTEXT if context_length is None else context_length
    card = Card(
        name=name,
        vocab_size=vocab_size,
        context_length=_integer("context_length", context, 2),
        eos_ids=tuple(_integer("an id in eos_ids", end, 0, vocab_size - 1) for end in ends),
        tokenizer=tokenizer,
    )
    width = _check_shapes(functions, params := on_device(params), card)
    largest = max(jax.tree.leaves(params), key=lambda leaf: leaf.size, default=np.float32(0))
    card = dataclasses.replace(card, width=width, dtype=str(largest.dtype))
    card, stamp = (card, UNVERSIONED) if version is None else stamped(card, version)
    kind = FunctionModel if state is None else RecurrentFunctionModel
    return kind(params, stamp, card, backends.choose("xla"), functions)


def _checked_functions(**given: Any) -> Functions:
    """Returns the user's functions as `Functions`, or raises if they do not make a usable set."""
    for name, function in given.items():
        if not callable(function) and (function is not None or name == "apply"):
            raise TypeError(f"{name} must be a function, not {function!r:.60}")
    needs = {
        "cache": "extend",
        "extend": "cache",
        "embed": "head",
        "step": "state",
        "steps": "state",
    }
    for name, other in needs.items():
        if given[name] is not None and given[other] is None:
            raise ValueError(f"`{name}` is of no use without `{other}`: give both")
    if given["state"] is not None:
        if (given["step"] is None) == (given["steps"] is None):
            raise ValueError("`state` needs exactly one of `step` and `steps`")
        if given["cache"] is not None:
            raise ValueError(
                "give `cache` or `state`, not both: a model with attention and recurrent layers "
                "needs a family or a Model of its own"
            )
    return Functions(**given, axes=(1,) if given["cache"] is None else slot_axes(given["cache"]))


def _check_shapes(f: Functions, params: Any, card: Card) -> int | None:
    """Traces each of the user's functions once, and raises ValueError for a wrong output shape.

    It returns the width of the features if there is an `embed`, and otherwise None.
    """
    rows = (_ROWS, min(_LENGTH, card.context_length))
    tokens = jax.ShapeDtypeStruct(rows, jnp.int32)
    try:
        output = _output_shape(f.apply, params, tokens)
    except Exception as error:
        error.add_note(
            f"from_function tried apply(params, tokens) on ids of shape {rows}. If that is longer "
            "than the model allows, give its context_length."
        )
        raise
    width, last = card.vocab_size, "vocab_size"
    if f.head is not None and isinstance(output, jax.ShapeDtypeStruct) and output.shape:
        width, last = output.shape[-1], "features"
    _require_floats(
        "apply", output, (*rows, width), f"[batch, length] ids map to [batch, length, {last}]"
    )
    if f.head is not None:
        logits = _output_shape(f.head, params, output)
        _require_floats("head", logits, (*rows, card.vocab_size), "its last axis is the vocab_size")
    if f.cache is not None and f.extend is not None:
        _check_cache_shapes(f.cache, f.extend, params, rows, width)
    if f.state is not None:
        _check_state_shapes(f, f.state, params, width)
    if f.embed is None:
        return None
    embedded = _output_shape(f.embed, params, tokens)
    _require_floats("embed", embedded, (*rows, width), "it must be as wide as the features")
    return width


def _check_cache_shapes(
    cache: MakeCache, extend: Extend, params: Any, rows: tuple[int, int], width: int
) -> None:
    """Raises ValueError unless `extend` returns outputs of `width` and a cache like its input."""
    (batch, capacity), count = rows, min(3, rows[1] - 1)

    def once(params: Any) -> Any:
        length = jnp.zeros(batch, jnp.int32)
        block = Block.chain(jnp.zeros((batch, count), jnp.int32), length + count)
        slots = Slots.of(block, length, capacity, capacity)
        return extend(params, cache(batch, capacity), block.tokens, slots)

    result = jax.eval_shape(once, params)
    if not isinstance(result, tuple) or len(result) != 2:
        raise ValueError(f"extend must return its output and the cache, not {result!r:.80}")
    _require_floats("extend", result[0], (batch, count, width), "it must give what apply does")
    before = jax.eval_shape(lambda: cache(batch, capacity))
    try:
        require_alike(before, result[1], "buffers")
    except ValueError as error:
        raise ValueError(f"extend must return a cache like the one it got: {error}") from None


def _check_state_shapes(f: Functions, state: MakeState, params: Any, width: int) -> None:
    """Raises ValueError unless the state has rows, and a step gives outputs and a state like it."""
    before, larger = (jax.eval_shape(functools.partial(state, n)) for n in (_ROWS, 2 * _ROWS))
    few, more = named_leaves(before), named_leaves(larger)
    if not few or few.keys() != more.keys():
        raise ValueError("state(batch) must give arrays, and the same ones for any batch")
    for name, leaf in few.items():
        if leaf.shape[:1] != (_ROWS,) or more[name].shape != (2 * _ROWS, *leaf.shape[1:]):
            raise ValueError(
                f"the state's {name or 'array'} has shape {leaf.shape} for {_ROWS} rows, and "
                f"{more[name].shape} for {2 * _ROWS}: each leaf needs the row as its first axis"
            )
    name, shape = ("step", (_ROWS,)) if f.steps is None else ("steps", (_ROWS, 3))

    def once(params: Any) -> Any:
        given = params, state(_ROWS), jnp.zeros(shape, jnp.int32)
        return f.step(*given) if f.step else cast(Steps, f.steps)(*given, jnp.ones(shape, bool))

    result = jax.eval_shape(once, params)
    if not isinstance(result, tuple) or len(result) != 2:
        raise ValueError(f"{name} must return its output and the state, not {result!r:.80}")
    _require_floats(name, result[0], (*shape, width), "it must give what apply does for a token")
    try:
        require_alike(before, result[1], "arrays")
    except ValueError as error:
        raise ValueError(f"{name} must return a state like the one it got: {error}") from None


def _output_shape(function: Apply, params: Any, given: Any) -> Any:
    return jax.eval_shape(lambda *both: function(*both), params, given)  # may be unhashable


def _require_floats(name: str, found: Any, shape: tuple[int, ...], reason: str) -> None:
    """Raises ValueError, giving `reason`, unless `name` returned one float array of `shape`."""
    if not isinstance(found, jax.ShapeDtypeStruct):
        raise ValueError(f"{name} must return one array, not a {type(found).__name__}")
    if found.shape != shape or not jnp.issubdtype(found.dtype, jnp.floating):
        raise ValueError(
            f"{name} gave {found.dtype}{list(found.shape)}, not floats of shape {list(shape)}: "
            f"{reason}"
        )


def _integer(name: str, value: Any, least: int, most: int = 2**30) -> int:
    """Returns an argument as an int, or raises ValueError unless it is an integer in the range."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_integer and least <= value <= most:
        return int(value)
    raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r:.60}")
