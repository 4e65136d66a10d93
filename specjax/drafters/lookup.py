"""This module implements prompt lookup (Saxena, 2023), which drafts by copying from the text."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.core import Context, Draft, Stream
from specjax.drafters.base import Drafter
from specjax.support.validation import integer
from specjax_models import Card

MAX_MATCH = 1024


class Lookup(Drafter):
    """`Lookup` finds the text's last n tokens earlier in the text, and drafts what followed them.

    It searches the prompt and the output. It takes the largest n that has a match, and the earliest
    such match. Without a match it drafts nothing.

    Attributes:
        longest: The largest n to try.
        shortest: The smallest n to try.
    """

    longest: int = 3
    shortest: int = 1

    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        """Returns the tokens that followed the best match, and the unchanged state."""
        matched = match_lengths(context, self.longest)
        start = lax.argmax(matched, 1, jnp.int32)
        source = start[:, None] + jnp.arange(context.k)[None, :]
        tokens = jnp.take_along_axis(context.tokens, source, axis=1, mode="clip")
        found = matched.max(axis=1) >= self.shortest
        return Draft(tokens, jnp.where(found, context.length - start, 0)), state

    def check(self, target: Card) -> None:
        """Raises ValueError unless 1 <= `shortest` <= `longest` <= `MAX_MATCH`."""
        longest = integer("longest", self.longest, minimum=1, maximum=MAX_MATCH)
        integer("shortest", self.shortest, minimum=1, maximum=longest)

    def label(self, greedy: bool) -> str:
        """Returns "lookup"."""
        return "lookup"


def match_lengths(context: Context, longest: int) -> Int[Array, "batch capacity"]:
    """Returns, for each position, how many tokens just before it match the end of the text.

    The count stops at `longest`, and is 0 for positions past the text.
    """
    text, length = context.tokens, context.length[:, None]
    position = jnp.arange(text.shape[1])[None, :]

    def compare(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        back, matching, matched = carry
        recent = jnp.take_along_axis(text, length - back, axis=1, mode="clip")
        matching &= (position >= back) & (jnp.roll(text, back, axis=1) == recent)
        return back + 1, matching, matched + matching

    first = (jnp.int32(1), position < length, jnp.zeros(text.shape, jnp.int32))
    return lax.while_loop(lambda c: (c[0] <= longest) & c[1].any(), compare, first)[2]
