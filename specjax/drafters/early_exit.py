"""The target's own first layers as the drafter (LayerSkip; Elhoushi et al., 2024)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from specjax.core.context import Context
from specjax.core.draft import Draft
from specjax.core.randomness import Stream
from specjax.drafters.cached import Cached
from specjax.support.validation import integer
from specjax_models import Block, Cache, Card, Model


class EarlyExit(Cached):
    """Puts the target's final norm and head after its first `layers` layers.

    It has no weights, cache or prefill of its own. Its keys and values go into the target's
    provisional slots, which verification then overwrites. A target that was not trained to exit
    early drafts poorly.
    """

    layers: int = struct.field(pytree_node=False)

    def network(self, context: Context) -> Any:
        return _FirstLayers(context.target, self.layers)

    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        target, committed = context.target, context.cache.length
        start = jnp.where(context.limit > 0, context.length - 1, committed)  # in either layout
        draft, cache = super().propose(target.commit(context.cache, start), context, stream)
        return draft.replace(cache=target.commit(cache, committed)), state

    def check(self, target: Card) -> None:
        super().check(target)
        if target.layers is None:
            raise ValueError(f"{target.name!r} cannot exit early: its card gives no `layers`")
        name = f"the exit layer of {target.name!r}"
        integer(name, self.layers, minimum=1, maximum=target.layers)

    def cost(self, target: Model) -> float:
        return self.layers / (target.card.layers or self.layers)

    def label(self, greedy: bool) -> str:
        return f"early-exit:{self.layers}"


@dataclasses.dataclass(frozen=True)
class _FirstLayers:
    model: Any
    layers: int

    def extend(self, cache: Cache, block: Block) -> tuple[Float[Array, "batch width _"], Cache]:
        return self.model.extend(cache, block, layers=self.layers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)
