"""This module defines the base class of a user's logits processors."""

import abc
from typing import Any

from jaxtyping import Array, Float, Int

from specjax.core.context import Context
from specjax.core.part import Part


class LogitsProcessor(Part):
    """A `LogitsProcessor` changes the next token's logits, before the temperature is applied.

    Subclasses are frozen dataclasses and pytrees, and their methods are pure and run under
    `jax.jit`. All memory belongs in the state, a pytree whose leaves have the row as their first
    axis: the round advances copies of it along the drafts, and keeps what the published tokens
    give. Rows must not depend on each other.
    """

    def init(self, context: Context) -> Any:
        """Returns the processor's state after the prompts."""
        return ()

    @abc.abstractmethod
    def process(self, state: Any, logits: Float[Array, "batch vocab"]) -> Array:
        """Returns new logits of the same shape, in which -inf rules a token out."""

    def advance(self, state: Any, token: Int[Array, " batch"]) -> Any:
        """Returns the processor's state after one more token."""
        return state
