"""Prompt lookup (Saxena, 2023): what followed the last few tokens before will follow them again."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.core.context import Context
from specjax.core.draft import Draft
from specjax.core.randomness import Stream
from specjax.drafters.base import Drafter
from specjax.support.validation import integer
from specjax_models import Card

MAX_MATCH = 1024


class Lookup(Drafter):
    """Copies from after the earliest occurrence of the last n tokens, in the prompt or the output.

    It takes the largest n from `longest` down to `shortest` that has one, and else drafts nothing.
    """

    longest: int = 3
    shortest: int = 1

    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        matched = match_lengths(context, self.longest)
        start = lax.argmax(matched, 1, jnp.int32)
        source = start[:, None] + jnp.arange(context.k)[None, :]
        tokens = jnp.take_along_axis(context.tokens, source, axis=1, mode="clip")
        found = matched.max(axis=1) >= self.shortest
        return Draft(tokens, jnp.where(found, context.length - start, 0)), state

    def check(self, target: Card) -> None:
        longest = integer("longest", self.longest, minimum=1, maximum=MAX_MATCH)
        integer("shortest", self.shortest, minimum=1, maximum=longest)

    def label(self, greedy: bool) -> str:
        return "lookup"


def match_lengths(context: Context, longest: int) -> Int[Array, "batch capacity"]:
    """For each token of the text, how many of those just before it are also the text's last."""
    text, length = context.tokens, context.length[:, None]
    position = jnp.arange(text.shape[1])[None, :]

    def compare(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        back, matching, matched = carry
        recent = jnp.take_along_axis(text, length - back, axis=1, mode="clip")
        matching &= (position >= back) & (jnp.roll(text, back, axis=1) == recent)
        return back + 1, matching, matched + matching

    first = (jnp.int32(1), position < length, jnp.zeros(text.shape, jnp.int32))
    return lax.while_loop(lambda c: (c[0] <= longest) & c[1].any(), compare, first)[2]
