"""What a drafter is given, and what it gives back."""

import abc
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.randomness import Stream
from specjax.state import Settings
from specjax_models import Block, Card


class Context(struct.PyTreeNode):
    """The published text, and the room that the next draft has.

    Attributes:
        tokens: Each row's prompt and output, up to `length`.
        limit: The most drafts that each row can use; 0 for a finished row.
        k: The width of a `Draft`, and the most proposal draws that a round may take.
        vocab_size: The target's.
    """

    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    settings: Settings
    limit: Int[Array, " batch"]
    k: int = struct.field(pytree_node=False)
    vocab_size: int = struct.field(pytree_node=False)


class Draft(struct.PyTreeNode):
    """Proposed tokens, of which the first `count` in each row are real.

    Attributes:
        logits: The q that each token was really drawn from, after any processing. None means that
            the tokens were chosen without chance, so that each q is a point mass.
        parents: For a tree, the earlier draft that each one follows, or -1 for the frontier.
            None means a chain.
    """

    tokens: Int[Array, "batch k"]
    count: Int[Array, " batch"]
    logits: Float[Array, "batch k vocab"] | None = None
    parents: Int[Array, "batch k"] | None = None

    def block(self, frontier: Int[Array, " batch"], running: Bool[Array, " batch"]) -> Block:
        """What the target verifies: the frontier at index 0, and then the drafts."""
        tokens = jnp.concatenate([frontier[:, None], self.tokens], axis=1)
        chain = Block.chain(tokens, jnp.where(running, 1 + self.count, 0))
        if self.parents is None:
            return chain
        node = chain.depth
        ancestor = jnp.pad(self.parents + 1, ((0, 0), (1, 0)))
        visible = node[:, :, None] == node[:, None, :]
        for _ in range(tokens.shape[1].bit_length()):  # each turn doubles the generations seen
            visible |= jnp.take_along_axis(visible, ancestor[:, :, None], axis=1)
            ancestor = jnp.take_along_axis(ancestor, ancestor, axis=1)
        depth = visible.sum(axis=-1, dtype=jnp.int32) - 1
        return Block(tokens, depth, visible & chain.visible)


class Drafter(struct.PyTreeNode, abc.ABC):
    """Subclasses are frozen dataclasses and pytrees: declare weights and tables as fields.

    The methods run under `jax.jit`. The state is any pytree whose leaves have the row as their
    first axis. Where its shapes follow the capacity, padding it with zeros must keep it valid.
    A row's draft must not depend on other rows.
    """

    def check(self, target: Card) -> None:
        """Raises ValueError if this drafter cannot serve that target."""

    def init(self, context: Context) -> Any:
        """The state after reading the prompts."""
        return ()

    @abc.abstractmethod
    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        """Up to `context.limit` tokens a row, with any chance drawn from `stream`."""

    def observe(self, state: Any, context: Context) -> Any:
        """The state once the round's tokens are in `context`."""
        return state


class NoDrafter(Drafter):
    """Proposes nothing, which makes the round plain decoding."""

    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        tokens = jnp.zeros((len(context.length), context.k), jnp.int32)
        return Draft(tokens, jnp.zeros_like(context.length)), state
