"""The text that a row's next token follows, drafts included."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int


class History(struct.PyTreeNode):
    """The built-in settings are functions of this alone, so a rejected draft leaves no trace."""

    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    prompt_length: Int[Array, " batch"]

    @property
    def last(self) -> Int[Array, " batch"]:
        return jnp.take_along_axis(self.tokens, self.length[:, None] - 1, axis=1, mode="clip")[:, 0]

    def append(self, token: Int[Array, " batch"]) -> Self:
        at = jnp.arange(len(token)), self.length
        tokens = jnp.asarray(self.tokens).at[at].set(token.astype(jnp.int32), mode="drop")
        return self.replace(tokens=tokens, length=self.length + 1)

    def since(self, start: Int[Array, " batch"]) -> Bool[Array, "batch capacity"]:
        position = jnp.arange(self.tokens.shape[1])[None, :]
        return (start[:, None] <= position) & (position < self.length[:, None])
