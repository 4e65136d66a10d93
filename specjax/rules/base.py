"""What a rule is given, and what it gives back."""

import abc
from typing import ClassVar, Self

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.arguments import check_shapes
from specjax.drafters import Draft
from specjax.randomness import Stream


class Decision(struct.PyTreeNode):
    """A rule's verdict, before any stop cuts it.

    Attributes:
        accepted: How many drafts are kept.
        token: The correction or bonus token that follows them.
        draws: At index j, the number of acceptance draws that could have influenced the round's
            first j + 1 tokens. The counter moves past those of the tokens that are published.
        path: For a tree, the indices in the block of the frontier (0) and of the kept drafts.
            None means the first ones.
        from_residual: For the log, whether `token` came from a residual and not from p itself.
    """

    accepted: Int[Array, " batch"]
    token: Int[Array, " batch"]
    draws: Int[Array, "batch k+1"]
    path: Int[Array, "batch k+1"] | None = None
    from_residual: Bool[Array, " batch"] | None = None

    @property
    def nodes(self) -> Int[Array, "batch k+1"]:
        """The path, for a chain too."""
        chain = lax.broadcasted_iota(jnp.int32, self.draws.shape, 1)
        return chain if self.path is None else self.path

    def conformed(self, p: Float[Array, "batch k+1 vocab"]) -> Self:
        """Checks a rule's shapes where they enter the round."""
        shapes = dict.fromkeys(["accepted", "token", "from_residual"], p.shape[:1])
        check_shapes("rule", self, shapes | dict.fromkeys(["draws", "path"], p.shape[:2]))
        return self


class AcceptanceRule(struct.PyTreeNode, abc.ABC):
    """Subclasses are frozen dataclasses and pytrees. `decide` runs under `jax.jit`."""

    #: Whether the output follows the target's distribution. Every result repeats this claim.
    exact: ClassVar[bool] = False

    @abc.abstractmethod
    def decide(
        self, p: Float[Array, "batch k+1 vocab"], draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        """`p[:, 0]` holds the processed logits after the frontier, `p[:, i + 1]` after draft i.

        A round may take one draw from `terminal`, and as many from `acceptance` as it reports.
        """
