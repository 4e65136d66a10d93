"""A drafter's guesses against the target and the text: its loss and its acceptance."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.drafters.learned.base import Guess
from specjax.training.losses import Logs, Loss
from specjax.training.texts import Texts
from specjax_models import LAST, Model

_FLOOR = -1e4  # for the log of 0, so that no loss meets an infinity


class Metrics(struct.PyTreeNode):
    """Means over the predicted tokens, when every earlier draft was the text's own token.

    Without a target, p is the text's token.

    Attributes:
        loss: NaN if the texts have an id outside the vocabulary.
        acceptance: For each depth, the sum of min(p, q) at temperature 1.
        agreement: How often the two likeliest tokens are the same: the acceptance when greedy.
        count: The predictions that those means are over.
    """

    loss: Float[Array, ""]
    acceptance: Float[Array, " depth"]
    agreement: Float[Array, " depth"]
    count: Int[Array, " depth"]


class _Truth(NamedTuple):
    """What follows each position, in the drafter's vocabulary. A token that it lacks is -1."""

    token: Int[Array, "rows n"]
    best: Int[Array, "rows n"]
    p: Logs | None = None  # renormalised
    mass: Float[Array, "rows n"] | None = None  # before that


def measure(
    guesses: Sequence[Guess],
    ids: Int[Array, " kept"] | None,
    vocab_size: int,
    target: Model | None,
    texts: Texts,
    loss: Loss,
) -> Metrics:
    """`ids` are the tokens that the guesses' logits stand for, if not the first ones."""
    truth = _truth(target, texts, ids, guesses[0].logits.shape[2], vocab_size)

    def at_depth(guess: Guess) -> tuple[Array, ...]:
        token, best, p, mass = jax.tree.map(lambda x: x[:, guess.positions], truth)
        counted, q = texts.predicts(guess.positions), _logs(guess.logits)
        losses = loss(p, q, token) + (0 if guess.penalty is None else guess.penalty)
        own = jax.nn.one_hot(token, q.shape[2]) if p is None else jnp.exp(p) * mass[..., None]
        return (
            guess.weight * _mean(losses, counted & (token >= 0)),  # as in EAGLE-3
            _mean(jnp.minimum(own, jnp.exp(q)).sum(axis=2), counted),
            _mean(q.argmax(axis=2) == best, counted),
            counted.sum(),
        )

    losses, *rest = map(jnp.stack, zip(*map(at_depth, guesses), strict=True))
    is_text = jnp.arange(texts.tokens.shape[1])[None, :] < texts.length[:, None]
    is_unknown = is_text & ((texts.tokens < 0) | (texts.tokens >= vocab_size))
    total = losses.sum() / sum(guess.weight for guess in guesses)
    return Metrics(jnp.where(is_unknown.any(), jnp.nan, total), *rest)


def _truth(
    target: Model | None, texts: Texts, ids: Array | None, size: int, vocab_size: int
) -> _Truth:
    kept = slice(size) if ids is None else ids
    place = jnp.full(vocab_size, -1).at[kept].set(jnp.arange(size))
    token = place[jnp.roll(texts.tokens, -1, axis=1)]
    if target is None or texts.states is None:
        return _Truth(token, token)
    logits = target.logits(texts.states[LAST], texts.predicts(jnp.arange(token.shape[1])))
    own = logits[..., kept]
    mass = jnp.exp(jax.nn.logsumexp(own, axis=2) - jax.nn.logsumexp(logits, axis=2))
    return _Truth(token, place[logits.argmax(axis=2)], _logs(own), mass)


def _logs(logits: Float[Array, "*rows vocab"]) -> Logs:
    return jnp.maximum(jax.nn.log_softmax(logits.astype(jnp.float32)), _FLOOR)


def _mean(values: Float[Array, "rows n"], counted: Bool[Array, "rows n"]) -> Float[Array, ""]:
    return jnp.where(counted, values, 0).sum() / jnp.maximum(counted.sum(), 1)
