"""Heads on the target's last hidden state: Stern et al. (2018), and Medusa (Cai et al., 2024)."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from specjax.core.context import Context, Hidden
from specjax.drafters.learned.base import Guess, Tokens
from specjax.drafters.learned.parallel import AtOnce
from specjax.drafters.learned.spec import Spec
from specjax_models import LAST, Model
from specjax_models.contract.model import States
from specjax_models.nn.layers import Linear, Weights

Last = Float[Array, "batch features"]


class Heads(AtOnce):
    """The state is the target's features before the frontier, from which that was drawn."""

    @abc.abstractmethod
    def features(
        self, x: Float[Array, "*rows features"], live: Bool[Array, "*rows"], depth: int
    ) -> list[Float[Array, "*rows features"]]:
        """What the head reads for each of the first `depth` drafts."""

    def init(self, context: Context) -> Last:
        return jnp.zeros((len(context.length), self.spec.architecture.width), jnp.float32)

    def absorb(self, state: Last, context: Context, hidden: Hidden) -> Last:
        return hidden.newest(hidden.states[LAST], state)

    def ahead(self, state: Last, context: Context, live: Array) -> tuple[Array, Last]:
        features = self.features(state, live[:, 0], live.shape[1])
        return self._logits(context.target, features, live), state

    def guesses(
        self, target: Model, tokens: Tokens, states: States, key: PRNGKeyArray | None
    ) -> list[Guess]:
        live, positions = jnp.ones((*tokens.shape, self.depth), bool), jnp.arange(tokens.shape[1])
        logits = self._logits(target, self.features(states[LAST], live[..., 0], self.depth), live)
        return [Guess(logits[:, :, i], positions + 1 + i, self.decay**i) for i in range(self.depth)]

    def _logits(self, target: Model, features: list[Array], live: Array) -> Array:
        if self.head is None or len(self.head.weight) == 1:
            return self.own_logits(target, jnp.stack(features, axis=-2), live)
        each = [self.own_logits(target, x, live[..., i], i) for i, x in enumerate(features)]
        return jnp.stack(each, axis=-2)


class Blockwise(Heads):
    """One wide feed-forward layer gives a vector for each draft, to add to the state."""

    kind = "blockwise"
    defaults: ClassVar = {"depth": 4}
    decay = 1.0
    gains: ClassVar = {"offsets": 0.1}

    hidden: Linear
    offsets: Linear

    @classmethod
    def parts(cls, spec: Spec, weights: Weights) -> dict[str, Any]:
        a, depth = spec.architecture, spec.config.size("depth")
        return {
            "hidden": weights.linear("hidden", a.width, depth * a.mlp_width, bias=True),
            "offsets": weights.linear("offsets", depth * a.mlp_width, depth * a.width, bias=True),
        }

    def features(self, x: Array, live: Array, depth: int) -> list[Array]:
        offsets = self.offsets(jax.nn.relu(self.hidden(x, live)), live)
        return [x + offset for offset in jnp.split(offsets, self.depth, axis=-1)[:depth]]


class Medusa(Heads):
    """Each draft has residual blocks of its own, and with a `vocabulary` its own head too."""

    kind = "medusa"
    defaults: ClassVar = {"depth": 4, "layers": 1, "head_per_depth": True}
    has_mlp = False
    gains: ClassVar = {"blocks.{}.0": 0.0}

    blocks: tuple[Linear, ...]

    @classmethod
    def stacked(cls, fields: Mapping[str, Any]) -> int:
        return fields["depth"]

    @classmethod
    def parts(cls, spec: Spec, weights: Weights) -> dict[str, Any]:
        width, bias = spec.architecture.width, spec.config.flag("bias", True)
        roles = (f"blocks.{{}}.{layer}" for layer in range(spec.config.size("layers")))
        return {"blocks": tuple(weights.linear(role, width, width, bias=bias) for role in roles)}

    def features(self, x: Array, live: Array, depth: int) -> list[Array]:
        found = [x] * depth
        for block in self.blocks:
            found = [y + jax.nn.silu(block(y, live, i)) for i, y in enumerate(found)]
        return found
