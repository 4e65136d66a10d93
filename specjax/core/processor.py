"""This module defines the base class of a user's logits processors."""

import abc
from typing import Any

from jaxtyping import Array, Float, Int

from specjax.core.context import Context
from specjax.core.part import Part


class LogitsProcessor(Part):
    """Changes the next token's logits, given what came before. It runs ahead of the temperature.

    Subclasses are frozen dataclasses and pytrees, and their methods are pure and run under
    `jax.jit`. All memory belongs in the state, a pytree whose leaves have the row as their first
    axis: the round advances copies of it along the drafts, and keeps what the published tokens
    give. Rows must not depend on each other.
    """

    def init(self, context: Context) -> Any:
        """The state after the prompts."""
        return ()

    @abc.abstractmethod
    def process(self, state: Any, logits: Float[Array, "batch vocab"]) -> Array:
        """New logits of the same shape. -inf rules a token out."""

    def advance(self, state: Any, token: Int[Array, " batch"]) -> Any:
        """The state after one more token."""
        return state
