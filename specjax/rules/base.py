"""What a rule is given, and what it gives back."""

import abc
from typing import ClassVar, Self

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.core.draft import Draft
from specjax.core.part import Part
from specjax.core.randomness import Purpose, Stream
from specjax.core.scores import Scores
from specjax.support.validation import check_shapes

Logits = Float[Array, "batch vocab"]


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
        chances: For the log, what each draft's uniform was compared with, or -1 if it was not.
            None means min(1, p/q), for those up to the last of the `draws`.
        terminal_draws: Like `draws`, for the terminal stream. None means one, for `token`.
    """

    accepted: Int[Array, " batch"]
    token: Int[Array, " batch"]
    draws: Int[Array, "batch k+1"]
    path: Int[Array, "batch k+1"] | None = None
    from_residual: Bool[Array, " batch"] | None = None
    chances: Float[Array, "batch k"] | None = None
    terminal_draws: Int[Array, "batch k+1"] | None = None

    @property
    def nodes(self) -> Int[Array, "batch k+1"]:
        """The path, for a chain too."""
        chain = lax.broadcasted_iota(jnp.int32, self.draws.shape, 1)
        return chain if self.path is None else self.path

    def spent(self, count: Int[Array, " batch"]) -> list[Int[Array, " batch"]]:
        """The acceptance and terminal draws that the first `count` tokens use up."""
        last, own = (jnp.arange(len(count)), count - 1), self.terminal_draws
        return [self.draws[last], count > self.accepted if own is None else own[last]]

    def conformed(self, p: Float[Array, "batch k+1 vocab"]) -> Self:
        """Checks a rule's shapes where they enter the round."""
        shapes = dict.fromkeys(["accepted", "token", "from_residual"], p.shape[:1])
        shapes |= dict.fromkeys(["draws", "path", "terminal_draws"], p.shape[:2])
        check_shapes("rule", self, shapes | {"chances": (len(p), p.shape[1] - 1)})
        return self


class AcceptanceRule(Part):
    """Subclasses are frozen dataclasses and pytrees. `decide` and `draw` run under `jax.jit`."""

    #: Whether the output follows the target's distribution. Every result repeats this claim.
    exact: ClassVar[bool] = False
    #: Whether `decide` reads `Draft.parents`. Trees are refused otherwise.
    trees: ClassVar[bool] = False
    #: Whether a tree whose children are picked by their scores is refused.
    needs_sampled_children: ClassVar[bool] = False
    #: The stream that the drafter is handed.
    proposals: ClassVar[Purpose] = Purpose.PROPOSAL

    @abc.abstractmethod
    def decide(
        self, scores: Scores, draft: Draft, acceptance: Stream, terminal: Stream
    ) -> Decision:
        """`scores.p[:, 0]` holds the target's logits after the frontier, and i + 1 after draft i.

        A round may take as many draws from either stream as its `Decision` reports.
        """

    def draw(
        self, stream: Stream, q: Logits, unused: Logits, index: Array, depth: Array
    ) -> tuple[Int[Array, " batch"], Logits]:
        """The draft with this index in a tree, and the logits that it was drawn from.

        `unused` is q without the tokens of its elder siblings. `depth` counts from 0.
        """
        return stream.categorical(unused, index), unused

    def check(self) -> None:
        """Raises ValueError if a field is out of range."""

    def require_shape(self, is_tree: bool) -> None:
        if is_tree and not self.trees:
            raise ValueError(
                f"{type(self).__name__} verifies chains, and this draft is a tree. It would test a "
                "draft against the logits after its sibling, and so change the output's law"
            )
