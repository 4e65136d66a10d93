"""The protocol of a tree's shape."""

import abc
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, Bool, Float, Int

from specjax.core.context import Context, Extent
from specjax.core.draft import Draft
from specjax.core.part import Part
from specjax.core.randomness import Stream

#: From a drafter's state, a draft, the indices of some of its tokens and which of those matter, to
#: the raw logits after each of them and the next state.
Peek = Callable[
    [Any, Draft, Int[Array, "batch n"], Bool[Array, "batch n"]],
    tuple[Float[Array, "batch n vocab"], Any],
]


class Shape(Part):
    """How a drafter that can score any node grows a tree."""

    @abc.abstractmethod
    def extent(self, k: int | None) -> Extent:
        """Its size, when it is cut at a depth of k."""

    @abc.abstractmethod
    def grow(
        self,
        first: Float[Array, "batch vocab"],
        peek: Peek,
        state: Any,
        context: Context,
        stream: Stream,
    ) -> tuple[Draft, Any]:
        """The draft and the drafter's state. `first` holds its raw logits after the frontier."""

    def check(self) -> None:
        """Raises ValueError if a field is out of range."""
