"""What a drafter is given, and what it gives back."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.arguments import check_shapes
from specjax.processing import Policy
from specjax.randomness import Stream
from specjax.settings import Settings
from specjax_models import Block, Card


class Context(struct.PyTreeNode):
    """The published text, and the room that the next draft has.

    Attributes:
        tokens: Each row's prompt and output, up to `length`.
        limit: The most drafts that each row can use; 0 for a finished row.
        k: The width of a `Draft`.
        vocab_size: The target's.
        policy: The draft's processors and temperature. `policy(logits)` gives a q for the next
            token, and `policy.advance(token)` the policy for the one after.
    """

    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    prompt_length: Int[Array, " batch"]
    settings: Settings
    limit: Int[Array, " batch"]
    k: int = struct.field(pytree_node=False)
    vocab_size: int = struct.field(pytree_node=False)
    policy: Policy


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

    @property
    def parent_nodes(self) -> Int[Array, "batch k"]:
        """For each draft, the row of p that scores it."""
        if self.parents is None:
            return jax.lax.broadcasted_iota(jnp.int32, self.tokens.shape, 1)
        return self.parents + 1

    def probabilities(
        self, p: Float[Array, "batch k+1 vocab"]
    ) -> tuple[Float[Array, "batch k"], Float[Array, "batch k"]]:
        """Each draft's probability under the target's processed logits `p`, and under its q."""
        rows = jnp.arange(len(p))[:, None]
        scoring = p[:, :-1] if self.parents is None else p[rows, self.parent_nodes]
        target = probability(scoring, self.tokens)
        if self.logits is None:
            return target, jnp.ones_like(target)
        return target, probability(self.logits.astype(p.dtype), self.tokens)

    def conformed(self, context: Context) -> Self:
        """Checks a drafter's shapes where they enter the round, and holds it to the limit."""
        batch, k = len(context.length), context.k
        logits = (batch, k, context.vocab_size)
        shapes = {"tokens": (batch, k), "count": (batch,), "logits": logits, "parents": (batch, k)}
        check_shapes("drafter", self, shapes)
        return self.replace(
            tokens=self.tokens.astype(jnp.int32),
            count=jnp.clip(self.count, 0, context.limit).astype(jnp.int32),
            logits=None if self.logits is None else self.logits.astype(float),
        )

    def block(self, frontier: Int[Array, " batch"], running: Bool[Array, " batch"]) -> Block:
        """What the target verifies: the frontier at index 0, and then the drafts."""
        tokens = jnp.concatenate([frontier[:, None], self.tokens], axis=1)
        chain = Block.chain(tokens, jnp.where(running, 1 + self.count, 0))
        if self.parents is None:
            return chain
        node = chain.depth
        ancestor = jnp.pad(self.parent_nodes, ((0, 0), (1, 0)))
        visible = node[:, :, None] == node[:, None, :]
        for _ in range(tokens.shape[1].bit_length()):  # each turn doubles the generations seen
            visible |= jnp.take_along_axis(visible, ancestor[:, :, None], axis=1)
            ancestor = jnp.take_along_axis(ancestor, ancestor, axis=1)
        depth = visible.sum(axis=-1, dtype=jnp.int32) - 1
        return Block(tokens, depth, visible & chain.visible)


def probability(
    logits: Float[Array, "*rows vocab"], tokens: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    """Zero for an id outside the vocabulary."""
    chosen = jax.nn.one_hot(tokens, logits.shape[-1], dtype=bool)
    return jnp.where(chosen, jax.nn.softmax(logits), 0).sum(axis=-1)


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
