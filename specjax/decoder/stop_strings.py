"""This module finds stop strings on the device, in the bytes that the tokens spell."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from specjax.sampling.history import History
from specjax.sampling.settings import PADDING
from specjax_models import Card


def completed(
    stops: Int[Array, "batch stops bytes"],
    starts_text: Bool[Array, " batch"],
    history: History,
    new: Int[Array, "batch n"],
    card: Card,
) -> Bool[Array, "batch n"]:
    """Returns for each `new` token whether the output holds a stop string once it is added.

    Only those that end in the new tokens are looked for: an earlier one would have ended the text.
    """
    spelled, starts, sizes, silent = _table(card)
    longest = max(1, int(sizes.max()))

    def one_row(
        stops: Array, at_start: Array, old: Array, is_output: Array, new: Array
    ) -> Bool[Array, " n"]:
        tokens = jnp.clip(jnp.concatenate([old, new]), 0, card.vocab_size - 1)
        counts = (
            jnp.concatenate([is_output, jnp.ones_like(new, bool)]) & ~jnp.asarray(silent)[tokens]
        )
        entry = jnp.where(at_start & (counts.cumsum() == 1), card.vocab_size, 0) + tokens
        size = jnp.where(counts, jnp.asarray(sizes)[entry], 0)
        end = size.cumsum()

        # The window holds the bytes that could be new, after as many as a stop could reach back.
        first, reach, room = end[len(old) - 1], stops.shape[1], len(new) * longest
        offset = first + jnp.arange(1 - reach, room)
        owner = jnp.searchsorted(end, offset, side="right").clip(max=len(end) - 1)
        at = jnp.asarray(starts)[entry[owner]] + offset - (end - size)[owner]
        byte = jnp.asarray(spelled).at[at].get(mode="clip").astype(stops.dtype)
        window = jnp.where((offset >= 0) & (offset < end[-1]), byte, PADDING)

        backwards = window[jnp.arange(room)[:, None] + jnp.arange(reach)[None, ::-1]]
        equal = (backwards[:, None] == stops[None]) | (stops[None] == PADDING)
        found = (equal.all(axis=2) & (stops[None, :, 0] != PADDING)).any(axis=1)
        return found.any() & (first + found.argmax() < end[len(old) :])

    is_output = history.since(history.prompt_length)
    return jax.vmap(one_row)(stops, starts_text, history.tokens, is_output, new)


@functools.lru_cache(maxsize=8)
def _table(card: Card) -> tuple[UInt8[np.ndarray, " bytes"], np.ndarray, np.ndarray, np.ndarray]:
    """Returns all tokens' bytes end to end, each one's start and size, and which spell nothing.

    Each token occurs twice: as it is spelled inside a text, and then as at the start of one.
    """
    ids, tokenizer = range(card.vocab_size), card.tokenizer
    texts = [tokenizer.spell(token, first) for first in (False, True) for token in ids]
    sizes = np.array(list(map(len, texts)), np.int32)
    spelled = np.frombuffer(b"".join(texts) + b"\0", np.uint8)
    return spelled, sizes.cumsum(dtype=np.int32) - sizes, sizes, sizes[: len(ids)] == 0
