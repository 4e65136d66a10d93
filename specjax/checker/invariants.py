"""The state check: after each round, the state is what the published tokens alone would give."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax.checker.bench import Bench
from specjax.checker.report import Finding
from specjax.decoder import Decoder
from specjax.log import RoundInfo
from specjax.state import State, Status
from specjax_models import Cache, Model, prefill
from specjax_models.function import FunctionModel


def check_state(bench: Bench, rng: np.random.Generator) -> Finding:
    """Rounds are pure, so they run twice: to learn the texts, and against one prefill of them."""
    decoder, first = bench.decoder, bench.rows(np.arange(len(bench.requests)), rng)
    last = bench.finish(first)
    fresh = _prefill(decoder.target, last.tokens, last.length, last.prompt_length)
    tolerance = 0.1 if is_narrow(decoder.target) else 1e-3

    before, worst, rounds = first, 0.0, 0
    for rounds, (state, info) in enumerate(bench.rounds(first), start=1):
        errors = np.asarray(_slot_errors(decoder.target, state.cache, fresh))
        worst = max(worst, float(errors.max()))
        for row, fault in _faults(decoder, first, before, state, info, errors, tolerance):
            where = f"after round {rounds}, with the output {state.output()[row]}"
            return bench.finding("state", False, f"{where}, {fault}", figures={"error": worst})
        before = state
    summary = (
        f"after each of {rounds} rounds of {bench.batch:,} rows, the cache holds the published "
        f"text and matches a fresh prefill to {worst:.1e} (tolerance {tolerance:g})"
    )
    return bench.finding("state", True, summary, figures={"error": worst})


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

    if decoder.processors:
        for row in np.flatnonzero(~np.asarray(_processors_agree(decoder, first, state))).tolist():
            yield row, "a processor's state is not the one that these tokens give"


_prefill = jax.jit(prefill)


@jax.jit
def _slot_errors(model: Model, cache: Cache, fresh: Cache) -> Float[Array, "batch capacity"]:
    """The relative distance of each committed slot, in the leaf where it is largest."""
    sizes = [jax.eval_shape(functools.partial(model.empty_cache, 1, n)) for n in (1, 2)]
    errors = []
    for found, expected, small, large in zip(
        *map(jax.tree.leaves, (cache, fresh, *sizes)), strict=True
    ):
        if small.shape == large.shape:
            continue
        axis = int(np.argmax(np.not_equal(small.shape, large.shape)))

        def norm(x: Array, axis: int = axis) -> Float[Array, "batch capacity"]:
            x = jnp.moveaxis(x, axis, 1).astype(jnp.float32)
            return jnp.linalg.norm(x.reshape(*x.shape[:2], -1), axis=2)

        if jnp.issubdtype(found.dtype, jnp.floating):
            errors.append(norm(found - expected) / jnp.maximum(norm(expected), 1e-30))
        else:
            errors.append(norm(found != expected))
    error = jnp.nan_to_num(jnp.stack(errors), nan=jnp.inf).max(axis=0)
    return jnp.where(jnp.arange(error.shape[1])[None, :] < cache.length[:, None], error, 0)


@jax.jit
def _processors_agree(decoder: Decoder, first: State, state: State) -> Any:
    is_new = state.history.since(first.length)
    replayed = decoder.advance_processors(first, jnp.where(is_new, state.tokens, -1))
    agree = jnp.ones(len(state.length), bool)
    for a, b in zip(*map(jax.tree.leaves, (state.processors, replayed.processors)), strict=True):
        same = (
            jnp.isclose(a, b, equal_nan=True) if jnp.issubdtype(a.dtype, jnp.floating) else a == b
        )
        agree &= same.all(axis=range(1, same.ndim))
    return agree
