"""What a drafter and a controller are told: before a round, and after it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.sampling.policy import Policy
from specjax.sampling.settings import Settings
from specjax_models import Block, Cache, Model
from specjax_models.contract.model import States

DEFAULT_K = 4


@dataclasses.dataclass(frozen=True)
class Extent:
    """The static size of a drafter's drafts.

    Attributes:
        depth: The most drafts on one path.
        width: The most drafts and probes in all.
        branches: Whether they may form a tree. It follows from a width above the depth.
        picked: Whether that tree's children are picked by their scores, and not drawn.
    """

    depth: int
    width: int
    branches: bool = False
    picked: bool = False

    def __post_init__(self) -> None:
        vars(self)["branches"] |= self.width > self.depth

    @classmethod
    def chain(cls, k: int | None) -> Self:
        k = DEFAULT_K if k is None else k
        return cls(k, k)

    @property
    def spare(self) -> int:
        """The cache slots that a draft may take beyond the end of the budget."""
        return self.width - 1 if self.branches else 0


class Context(struct.PyTreeNode):
    """The published text, and the room that the next draft has.

    Attributes:
        tokens: Each row's prompt and output, up to `length`.
        limit: The most drafts that each row can use on one path; 0 for a finished row.
        vocab_size: The target's.
        policy: The draft's processors and temperature. `policy(logits)` gives a q for the next
            token, and `policy.advance(token)` the policy for the one after.
        target: For a drafter that shares its weights. One that writes past the length of its
            `cache` hands that back in the `Draft`.
        limit_for: The limit that the controller would give one of this drafter's members.
        go_on: Whether the controller wants more. It takes the number of drafts so far, the
            drafter's probability of the latest, and that of them all. With `drafter=`, the price
            is that member's.
        draw: The rule's `draw`, for a node of a tree.
    """

    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    prompt_length: Int[Array, " batch"]
    settings: Settings
    limit: Int[Array, " batch"]
    extent: Extent = struct.field(pytree_node=False)
    vocab_size: int = struct.field(pytree_node=False)
    policy: Policy
    target: Model
    cache: Cache
    limit_for: Callable[[Any], Int[Array, " batch"]]
    go_on: Callable[..., Bool[Array, " batch"]]
    draw: Callable[..., Any]

    @property
    def k(self) -> int:
        """The width of a `Draft`."""
        return self.extent.width

    @property
    def room(self) -> Int[Array, " batch"]:
        """The most drafts and probes that each row can use. For a chain it is the limit."""
        return jnp.where(self.limit > 0, jnp.minimum(self.limit + self.extent.spare, self.k), 0)


class Feedback(struct.PyTreeNode):
    """What became of a draft.

    Attributes:
        block: What the target read: the frontier at index 0, and then the draft.
        logits: The target's raw logits after each of those tokens.
        path: The indices of the frontier and of the `accepted` drafts, and then padding.
        rejected: Whether a draft failed after those.
        published: The number of new tokens; 0 in a row that did not run.
    """

    block: Block
    logits: Float[Array, "batch k+1 vocab"]
    path: Int[Array, "batch k+1"]
    accepted: Int[Array, " batch"]
    rejected: Bool[Array, " batch"]
    published: Int[Array, " batch"]


class Hidden(struct.PyTreeNode):
    """The target's hidden states at `count` published tokens of each row, from `start` on.

    They arrive in order, once for every token but the frontier.

    Attributes:
        states: [batch, width, features] for each layer that the drafter `reads`.
    """

    start: Int[Array, " batch"]
    count: Int[Array, " batch"]
    states: States
    width: int = struct.field(pytree_node=False)

    def newest(
        self, values: Float[Array, "batch width n"], before: Float[Array, "batch n"]
    ) -> Float[Array, "batch n"]:
        """Each row's entry for the last of these tokens, or what it had `before` if none came."""
        found = values[jnp.arange(len(values)), self.count - 1].astype(before.dtype)
        return jnp.where(self.count[:, None] > 0, found, before)
