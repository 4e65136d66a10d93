"""The state check: after each round, the state is what the published tokens alone would give."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax.checker.harness import Harness
from specjax.checker.report import Finding
from specjax.core.state import State, Status
from specjax.decoder.decoder import Decoder
from specjax.log import RoundInfo
from specjax_models import Block, Cache, Model, prefill
from specjax_models.contract.versions import named_leaves
from specjax_models.functions.model import FunctionModel


def check_state(harness: Harness, rng: np.random.Generator) -> Finding:
    """Rounds are pure, so they run twice: to learn the texts, and against one prefill of them."""
    decoder, first = harness.decoder, harness.rows(np.arange(len(harness.requests)), rng)
    last = harness.finish(first)
    fresh = _prefill(decoder.target, last.tokens, last.length, last.prompt_length)
    tolerance = 0.1 if is_narrow(decoder.target) else 1e-3

    before, worst, rounds = first, 0.0, 0
    unexplained: dict[str, None] = {}
    for rounds, (state, info) in enumerate(harness.rounds(first), start=1):
        errors = np.asarray(_slot_errors(decoder.target, state, fresh))
        worst = max(worst, float(errors.max()))
        differing, moved = _other_leaves(decoder.target, state, tolerance)
        unexplained |= dict.fromkeys(differing)
        cause = (
            f"the cache's {', '.join(differing)} is not what a prefill gives, nor are the logits"
        )
        faults = _faults(decoder, first, before, state, info, errors, tolerance)
        for row, fault in itertools.chain(faults, ((row, cause) for row in moved)):
            where = f"after round {rounds}, with the output {state.output()[row]}"
            return harness.finding("state", False, f"{where}, {fault}", figures={"error": worst})
        before = state
    summary = (
        f"after each of {rounds} rounds of {harness.batch:,} rows, the cache holds the published "
        f"text and matches a fresh prefill to {worst:.1e} (tolerance {tolerance:g})"
    )
    if unexplained:
        summary += (
            f", except for {', '.join(unexplained)}. That has no slot for each token and changed "
            "no logit, so the check cannot tell whether it holds provisional values or wrong ones"
        )
    return harness.finding(
        "state", None if unexplained else True, summary, figures={"error": worst}
    )


def is_narrow(model: Model) -> bool:
    """Whether the model computes with fewer bits than float32 has."""
    if isinstance(model, FunctionModel):  # it may narrow its operands anywhere inside
        traced = jax.make_jaxpr(lambda own: own.forward(jnp.zeros((1, 2), jnp.int32)))(model)
        if "f16[" in str(traced):
            return True
    native, leaves = model.backend.native, jax.tree.leaves(model)
    if native and native.couples and any(jnp.result_type(leaf) == jnp.uint16 for leaf in leaves):
        return True
    cache = jax.eval_shape(functools.partial(model.empty_cache, 1, 1))
    return any(leaf.dtype in (jnp.bfloat16, jnp.float16) for leaf in jax.tree.leaves(cache))


def _faults(
    decoder: Decoder,
    first: State,
    before: State,
    state: State,
    info: RoundInfo,
    errors: Float[np.ndarray, "batch capacity"],
    tolerance: float,
) -> Iterator[tuple[int, str]]:
    status, length, cached = map(np.asarray, (state.status, state.length, state.cache.length))
    for row in np.flatnonzero(status >= Status.BAD_LOGITS).tolist():
        yield row, "the target's processed logits are no distribution"

    published = ([token for token in row if token >= 0] for row in np.asarray(info.tokens).tolist())
    for row, (old, added, new) in enumerate(
        zip(before.output(), published, state.output(), strict=True)
    ):
        if old + added != new:
            yield row, f"the round should have added {added} to {old}"

    owed = length - 1 + decoder.layout.retained * (status == Status.RUNNING)
    for row in np.flatnonzero(cached != owed).tolist():
        yield row, f"the cache holds {cached[row]} slots, not {owed[row]}"

    for row, slot in np.argwhere(errors > tolerance)[:1].tolist():
        token = int(state.tokens[row, slot])
        yield row, f"the cache's slot {slot} is not what a prefill gives for its token, {token}"

    if decoder.processors or decoder.draft_processors:
        for row in np.flatnonzero(~np.asarray(_processors_agree(decoder, first, state))).tolist():
            yield row, "a processor's state is not the one that these tokens give"


_prefill = jax.jit(prefill)


def _slot_axes(model: Model, capacity: int) -> list[int | None]:
    """Returns for each leaf of the cache the axis that has one entry a slot, or None."""
    sizes = (jax.eval_shape(functools.partial(model.empty_cache, 1, n)) for n in (1, capacity))
    axes = []
    for small, large in zip(*map(jax.tree.leaves, sizes), strict=True):
        pairs = list(zip(small.shape, large.shape, strict=True))
        has_slots = [(a, b) for a, b in pairs if a != b] == [(1, capacity)]
        axes.append(pairs.index((1, capacity)) if has_slots else None)
    return axes


def _distance(found: Array, expected: Array, kept: int) -> Float[Array, "*kept"]:
    """Returns the relative distance over all but the first `kept` axes. NaN counts as infinite."""

    def norm(x: Array) -> Float[Array, "*kept"]:
        return jnp.sqrt(jnp.square(abs(x).astype(jnp.float32)).sum(axis=range(kept, x.ndim)))

    if not jnp.issubdtype(found.dtype, jnp.inexact):
        return norm(found != expected)
    difference = norm(jnp.where(found == expected, 0, found - expected))
    size = norm(jnp.where(jnp.isinf(expected), 0, expected))
    return jnp.nan_to_num(difference / jnp.maximum(size, 1e-30), nan=jnp.inf)


@jax.jit
def _slot_errors(model: Model, state: State, fresh: Cache) -> Float[Array, "batch capacity"]:
    """The relative distance of each committed slot, in the leaf where it is largest."""
    error, capacity = jnp.zeros(state.tokens.shape), state.tokens.shape[1]
    leaves = map(jax.tree.leaves, (state.cache, fresh))
    for axis, *pair in zip(_slot_axes(model, capacity), *leaves, strict=True):
        if axis is not None:
            found, expected = (jnp.moveaxis(leaf, axis, 1) for leaf in pair)
            error = jnp.maximum(error, _distance(found, expected, 2))
    return jnp.where(jnp.arange(capacity)[None, :] < state.cache.length[:, None], error, 0)


def _other_leaves(model: Model, state: State, tolerance: float) -> tuple[list[str], list[int]]:
    """Compares the leaves without slots, such as a recurrent state, with a prefill of this text.

    Returns the names of those that differ, and the rows in which the next logits then differ too.
    """
    cache, axes = state.cache, _slot_axes(model, state.tokens.shape[1])
    leaves = zip(named_leaves(cache).items(), axes, strict=True)
    others = {name: x for (name, x), axis in leaves if axis is None and x is not cache.length}
    if not others:
        return [], []
    fresh = _prefill(model, state.tokens, cache.length, state.prompt_length)
    expected = named_leaves(fresh)
    names = [n for n, x in others.items() if _distance(x, expected[n], 1).max() > tolerance]
    if not names:
        return [], []
    moved = _distance(_next_logits(model, state, cache), _next_logits(model, state, fresh), 1)
    return names, np.flatnonzero(state.running & (moved > tolerance)).tolist()


@jax.jit
def _next_logits(model: Model, state: State, cache: Cache) -> Float[Array, "batch 1 vocab"]:
    """Returns the logits after one more token in each running row, with their maximum at 0."""
    block = Block.chain(state.frontier[:, None], state.running.astype(jnp.int32))
    logits = model.logits(model.extend(cache, block)[0], block.live)
    return logits - logits.max(axis=2, keepdims=True)


@jax.jit
def _processors_agree(decoder: Decoder, first: State, state: State) -> Any:
    is_new = state.history.since(first.length)
    replayed = decoder.advance_processors(first, jnp.where(is_new, state.tokens, -1))
    agree = jnp.ones(len(state.length), bool)
    leaves = (jax.tree.leaves((s.processors, s.draft_processors)) for s in (state, replayed))
    for a, b in zip(*leaves, strict=True):
        same = (
            jnp.isclose(a, b, equal_nan=True) if jnp.issubdtype(a.dtype, jnp.floating) else a == b
        )
        agree &= same.all(axis=range(1, same.ndim))
    return agree
