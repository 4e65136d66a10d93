"""The protocol of a drafter."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.context import Context, Extent, Feedback, Hidden
from specjax.core.draft import Draft
from specjax.core.part import Part
from specjax.core.randomness import Stream
from specjax.support.descriptions import models_in
from specjax.trees.base import Shape
from specjax_models import Card, Model


class Drafter(Part):
    """Subclasses are frozen dataclasses and pytrees: declare weights and tables as fields.

    Only `propose` is required. It runs under `jax.jit`, as do `init`, `absorb` and `observe`.
    The state is any pytree whose leaves have the row as their first axis. Where its shapes follow
    the capacity, padding it with zeros must keep it valid. A row's draft must not depend on other
    rows.
    """

    #: Whether its models may have other tokenizers than the target. The checker's toy then does.
    translates: ClassVar[bool] = False

    def init(self, context: Context) -> Any:
        """The state after reading the prompts. The target reads them afterwards."""
        return ()

    @abc.abstractmethod
    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        """Up to `context.limit` tokens a row, with any chance drawn from `stream`."""

    def reads(self, target: Card) -> tuple[int, ...]:
        """The target's layers whose input it wants in `absorb`. -1 gives the final features."""
        return ()

    def absorb(self, state: Any, context: Context, hidden: Hidden) -> Any:
        """The state once the target has read more: a chunk of the prompts, or a round's path."""
        return state

    def observe(self, state: Any, context: Context, feedback: Feedback) -> Any:
        """The state once the round's tokens are in `context`."""
        return state

    def check(self, target: Card) -> None:
        """Raises ValueError if a field is out of range, or this cannot serve that target."""

    def extent(self, k: int | None) -> Extent:
        """How large its drafts are, with at most k on a path. None leaves that to the drafter."""
        return Extent.chain(k)

    def with_tree(self, tree: Shape) -> Self | None:
        """This drafter growing that tree, or None if it cannot."""
        return None

    def cost(self, target: Model) -> float:
        """What one draft costs in passes of the target, judged by the bytes of their weights."""
        return share_of(target, weight_bytes(models_in(self)))

    @property
    def members(self) -> Sequence["Drafter"]:
        """Those that the controller prices apart."""
        return (self,)

    def label(self, greedy: bool) -> str:
        """What `Result.drafter` says for a request that is greedy, or that samples."""
        return type(self).__name__

    def counts(self, state: Any) -> Mapping[str, Int[Array, " batch"]]:
        """Whatever it has counted in its state, for `Stats.drafter_counts`."""
        return {}


class NoDrafter(Drafter):
    """Proposes nothing, which makes the round plain decoding."""

    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        tokens = jnp.zeros((len(context.length), context.k), jnp.int32)
        return Draft(tokens, jnp.zeros_like(context.length)), state

    def label(self, greedy: bool) -> str:
        return "none"


def weight_bytes(weights: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(weights))


def share_of(target: Model, size: int) -> float:
    """So many bytes over the target's. A function that closes over its weights shows none."""
    is_shown = weight_bytes(getattr(target, "params", target)) > 0
    return size / weight_bytes(target) if is_shown else 0.1 * bool(size)
