"""This module applies the built-in settings that change logits before the temperature."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.sampling import grammar
from specjax.sampling.history import History
from specjax.sampling.settings import Settings
from specjax_models import Card

Logits = Float[Array, "batch vocab"]


def penalise(logits: Logits, history: History, settings: Settings, card: Card) -> Logits:
    """Returns the logits after the biases, penalties, bans and grammar, in transformers' order."""
    s, text = settings, history.tokens

    def tally(ids: Int[Array, "batch n"], weights: Array) -> Logits:
        at = jnp.arange(len(ids))[:, None], jnp.where(ids < 0, logits.shape[1], ids)
        return jnp.zeros_like(logits).at[at].add(weights.astype(logits.dtype), mode="drop")

    def column(values: Array) -> Float[Array, "batch 1"]:
        return values[:, None].astype(logits.dtype)

    # An encoder-decoder's own text begins at its start token.
    start = (history.prompt_length - 1) * card.is_encoder_decoder
    if s.bias_ids is not None and s.bias_values is not None:
        logits += tally(s.bias_ids, s.bias_values)
    if s.repetition_penalty is not None:
        factor = jnp.where(tally(text, history.since(start)) > 0, column(s.repetition_penalty), 1)
        logits = jnp.where(logits < 0, logits * factor, logits / factor)
    if s.presence_penalty is not None:
        seen = tally(text, history.since(history.prompt_length)) > 0
        logits -= column(s.presence_penalty) * seen
    if s.frequency_penalty is not None:
        logits -= column(s.frequency_penalty) * tally(text, history.since(history.prompt_length))
    if s.no_repeat_ngram_size is not None:
        banned = tally(text, _completions(history, start, s.no_repeat_ngram_size)) > 0
        logits = jnp.where(banned, -jnp.inf, logits)
    if s.min_new_tokens is not None:
        ends = end_ids(s, card)
        early = history.length - history.prompt_length < s.min_new_tokens
        banned = tally(ends, jnp.broadcast_to(early[:, None], ends.shape)) > 0
        logits = jnp.where(banned, -jnp.inf, logits)
    if s.grammar is not None:
        logits = jnp.where(
            grammar.allowed(s.grammar, s.starts_text, history, card), logits, -jnp.inf
        )
    return logits


def end_ids(settings: Settings, card: Card) -> Int[Array, "batch ids"]:
    """Returns the ids that end each row: the EOS ids and its own. A negative one is padding."""
    eos = jnp.tile(jnp.array([card.eos_ids], jnp.int32), (len(settings.k), 1))
    own = settings.stop_token_ids
    return eos if own is None else jnp.concatenate([eos, own], axis=1)


def _completions(
    history: History, start: Int[Array, " batch"], size: Int[Array, " batch"]
) -> Bool[Array, "batch capacity"]:
    """Returns a mask of the earlier tokens that would repeat an n-gram if they came next."""
    text, size = history.tokens, jnp.where(size > history.length, 0, size)

    def compare(back: Int[Array, ""], same: Array) -> Array:
        recent = jnp.take_along_axis(text, history.length[:, None] - back, axis=1, mode="clip")
        return same & ((jnp.roll(text, back, axis=1) == recent) | (back >= size[:, None]))

    return lax.fori_loop(
        1, size.max(), compare, history.since(start + size - 1) & (size > 0)[:, None]
    )
