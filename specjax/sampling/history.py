"""This module defines `History`, the text that each row's next token follows."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int


class History(struct.PyTreeNode):
    """A `History` is each row's text so far, which may include drafts.

    The built-in penalties are functions of this alone, so a rejected draft leaves no trace.
    """

    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    prompt_length: Int[Array, " batch"]

    @property
    def last(self) -> Int[Array, " batch"]:
        """Returns each row's last token."""
        return jnp.take_along_axis(self.tokens, self.length[:, None] - 1, axis=1, mode="clip")[:, 0]

    def append(self, token: Int[Array, " batch"]) -> Self:
        """Returns the history with one more token in each row."""
        at = jnp.arange(len(token)), self.length
        tokens = jnp.asarray(self.tokens).at[at].set(token.astype(jnp.int32), mode="drop")
        return self.replace(tokens=tokens, length=self.length + 1)

    def since(self, start: Int[Array, " batch"]) -> Bool[Array, "batch capacity"]:
        """Returns a mask of each row's positions from `start` up to its length."""
        position = jnp.arange(self.tokens.shape[1])[None, :]
        return (start[:, None] <= position) & (position < self.length[:, None])
