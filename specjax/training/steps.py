"""One step of training, and the measure of acceptance, as pure functions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from specjax.training import trainees
from specjax.training.losses import Loss, loss_for
from specjax.training.metrics import Metrics, measure
from specjax.training.texts import Texts
from specjax.training.trainees import Trainee
from specjax_models import Block, Model
from specjax_models.contract.model import tap
from specjax_models.contract.versions import stamp_of


class TrainState(struct.PyTreeNode):
    """`drafter` is ready to draft at any step. `key` is Threefry key data, and never changes."""

    drafter: Trainee
    opt_state: optax.OptState
    step: Int[Array, ""]
    key: UInt32[Array, " 2"]


def init(
    drafter: Trainee, optimizer: optax.GradientTransformation, key: PRNGKeyArray
) -> TrainState:
    """The state before the first step, with the weights in plain float32."""
    drafter, step = trainees.prepared(drafter), jnp.zeros((), jnp.int32)
    return TrainState(drafter, optimizer.init(drafter.params), step, jax.random.key_data(key))


@functools.partial(jax.jit, static_argnames=("optimizer", "loss"))
def train_step(
    state: TrainState,
    target: Model | None,
    texts: Any,
    *,
    optimizer: optax.GradientTransformation,
    loss: str | Loss | None = None,
) -> tuple[TrainState, Metrics]:
    """One update of the drafter against a frozen target. It is pure, and donates nothing.

    Args:
        target: None trains a language model on the text alone.
        texts: `Texts`, `Rollouts` or an array of token ids.
        loss: A name from `LOSSES` or a function like those. By default it is the forward KL, or
            without a target the cross-entropy.
    """
    texts, step = _with_states(state.drafter, target, texts), state.step + 1
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key, impl="threefry2x32"), state.step)

    def objective(params: Any) -> tuple[Array, Metrics]:
        drafter = trainees.with_params(state.drafter, params, step)
        metrics = _measure(drafter, target, texts, loss, key)
        return metrics.loss, metrics

    params = state.drafter.params
    gradients, metrics = jax.grad(objective, has_aux=True)(params)
    updates, moments = optimizer.update(gradients, state.opt_state, params)
    drafter = trainees.with_params(state.drafter, optax.apply_updates(params, updates), step)
    return state.replace(drafter=drafter, opt_state=moments, step=step), metrics


@functools.partial(jax.jit, static_argnames="loss")
def evaluate(
    drafter: Trainee, target: Model | None, texts: Any, *, loss: str | Loss | None = None
) -> Metrics:
    """What `train_step` reports, without its noise and without an update."""
    drafter = trainees.prepared(drafter)
    return _measure(drafter, target, _with_states(drafter, target, texts), loss, None)


@jax.jit
def annotate(drafter: Trainee, target: Model | None, texts: Any) -> Texts:
    """The texts with the target's hidden states, which spares the steps on them its pass.

    A step runs the target again if it has another version, or the drafter reads other layers.
    """
    trainees.require_fit(drafter, target)
    texts = Texts.of(texts)
    if target is None:
        return texts
    return _annotated(target, texts, trainees.reads(drafter, target))


def _annotated(target: Model, texts: Texts, layers: Sequence[int]) -> Texts:
    cache, block = target.empty_cache(*texts.tokens.shape), Block.chain(texts.tokens, texts.length)
    states = tap(target, cache, block, layers)[1]
    return texts.replace(
        states={i: jnp.where(block.live[..., None], x, 0) for i, x in states.items()},
        stamp=jnp.full(len(texts), stamp_of(target)),
    )


def _with_states(drafter: Trainee, target: Model | None, given: Any) -> Texts:
    trainees.require_fit(drafter, target)
    texts = Texts.of(given)
    if target is None:
        return texts
    if texts.states is None or not {*trainees.reads(drafter, target)} <= texts.states.keys():
        return annotate(drafter, target, texts)
    layers, is_stale = list(texts.states), jnp.any(texts.stamp != stamp_of(target))
    return jax.lax.cond(is_stale, lambda: _annotated(target, texts, layers), lambda: texts)


def _measure(
    drafter: Trainee,
    target: Model | None,
    texts: Texts,
    loss: str | Loss | None,
    key: PRNGKeyArray | None,
) -> Metrics:
    guesses = trainees.guesses(drafter, target, texts, key)
    ids, size = getattr(drafter, "token_ids", None), (target or drafter).card.vocab_size
    return measure(guesses, ids, size, target, texts, loss_for(loss, has_target=target is not None))
