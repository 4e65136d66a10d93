"""This module defines `Experts`, the feed-forward of a mixture of experts."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax_models.devices.mesh import MODEL
from specjax_models.devices.native import experts as native
from specjax_models.devices.native import ops
from specjax_models.nn.expert_linear import ExpertLinear
from specjax_models.nn.kinds import Features, Live, Matrix, Parts, Shape
from specjax_models.nn.layers import Linear, Weights, activate


@dataclasses.dataclass(frozen=True)
class ExpertMatrices:
    """`ExpertMatrices` is the `Shape` of an `ExpertLinear`: one `matrix` for each expert."""

    experts: int
    matrix: Matrix

    def read(self, weights: Weights, role: str) -> Linear:
        """Returns the experts' linear map of a role."""
        m = self.matrix
        return weights.experts(role, self.experts, m.inputs, *m.outputs, bias=m.bias)


class Routing(NamedTuple):
    """A `Routing` holds each token's experts, which are -1 for padding, and their weights."""

    chosen: Int[Array, "batch width choices"]
    weights: Float[Array, "batch width choices"]

    def distinct(self, experts: int) -> Int[Array, " batch"]:
        """Returns how many different ones, of so many `experts`, each row's tokens have chosen."""
        is_chosen = self.chosen[..., None] == jnp.arange(experts)[None, None, None, :]
        return is_chosen.any(axis=(1, 2)).sum(axis=1, dtype=jnp.int32)


@dataclasses.dataclass(frozen=True)
class Experts:
    """`Experts` is a `FeedForward` in which a router sends each token to a few gated MLPs.

    An expert takes every token that chooses it, so a token's result never depends on the others.

    Attributes:
        experts: The number of experts.
        chosen: How many of them each token takes.
        hidden: The hidden width of each.
        activation: The activation of each one's gate.
        renormalize: Whether the softmax is over a token's chosen experts, rather than over all.
        bias: Whether the router and the experts have biases.
        shared: The hidden width of an MLP that every token takes under a sigmoid gate, or 0.
        clamp: The limit and the slope of gpt-oss's activation, which then replaces `activation`.
    """

    experts: int
    chosen: int
    hidden: int
    activation: str
    renormalize: bool = True
    bias: bool = False
    shared: int = 0
    clamp: tuple[float, float] | None = None

    def parts(self, width: int) -> dict[str, Shape]:
        """Returns the shapes of the router, the experts and any shared expert."""
        up = Matrix(width, (self.hidden, self.hidden), self.bias)
        down = Matrix(self.hidden, (width,), self.bias)
        shapes: dict[str, Shape] = {
            "router": Matrix(width, (self.experts,), self.bias),
            "experts_up": ExpertMatrices(self.experts, up),
            "experts_down": ExpertMatrices(self.experts, down),
        }
        if self.shared:
            shapes["shared_gate"] = Matrix(width, (1,))
            shapes["shared_up"] = Matrix(width, (self.shared, self.shared))
            shapes["shared_down"] = Matrix(self.shared, (width,))
        return shapes

    def __call__(self, parts: Parts, x: Features, live: Live) -> Features:
        """Returns the weighted sum of each token's experts."""
        return self.routed(parts, x, live)[0]

    def routed(
        self, parts: Parts, x: Features, live: Live
    ) -> tuple[Features, Int[Array, " batch"]]:
        """Returns the update, and how many distinct experts each row's live tokens have chosen."""
        routing = self.route(parts, x, live)
        update = self.mix(parts, x, routing)
        if self.shared:
            up = parts["shared_up"]
            hidden = activate(up.module, self.activation, up(x, live), live)
            gate = jax.nn.sigmoid(parts["shared_gate"](x, live))
            update += gate * parts["shared_down"](hidden, live)
        return update, routing.distinct(self.experts)

    def route(self, parts: Parts, x: Features, live: Live) -> Routing:
        """Returns the router's choices, best first. Of equal experts it takes the earlier."""
        logits = parts["router"](x, live)
        if variant := parts["router"].module.backend.native:
            how = {"count": self.chosen, "renormalize": self.renormalize, "variant": variant}
            kernel = functools.partial(native.route, **how)
            return Routing(*ops.differentiable(kernel, self._best, logits, live))
        return Routing(*self._best(logits, live))

    def mix(self, parts: Parts, x: Features, routing: Routing) -> Features:
        """Returns the weighted sum of the experts in `routing`, without any shared expert."""
        up, down, chosen = parts["experts_up"], parts["experts_down"], routing.chosen
        outputs = down(self._activate(up.module, up(x[:, :, None], chosen), chosen >= 0), chosen)
        if variant := down.module.backend.native:
            kernel = functools.partial(native.combine, variant=variant)
            return ops.differentiable(kernel, _weighted_sum, outputs, routing.weights)
        update = _weighted_sum(outputs, routing.weights)
        return jax.lax.psum(update, MODEL) if down.module.cut.column_shards > 1 else update

    def _best(self, logits: Array, live: Live) -> tuple[Array, Array]:
        """Returns the fields of a `Routing`, in plain JAX."""
        best, chosen = jax.lax.top_k(logits, self.chosen)
        peak, is_live = best[..., :1], live[..., None]
        total = jnp.exp((best if self.renormalize else logits) - peak).sum(axis=-1, keepdims=True)
        return jnp.where(is_live, chosen, -1), jnp.where(is_live, jnp.exp(best - peak) / total, 0)

    def _activate(self, up: ExpertLinear, hidden: Array, live: Array) -> Array:
        if self.clamp is None:
            return activate(up, self.activation, hidden, live)
        limit, slope = self.clamp

        def clamped(hidden: Array, _: Array) -> Array:
            gate, value = up.apart(hidden)
            gate = jnp.minimum(gate, limit)
            return gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(value, -limit, limit) + 1)

        if variant := up.backend.native:
            kernel = functools.partial(
                ops.swiglu, limit=limit, alpha=slope, offset=1.0, variant=variant
            )
            return ops.differentiable(kernel, clamped, hidden, live)
        return clamped(hidden, live)


def _weighted_sum(outputs: Array, weights: Array) -> Array:
    return jnp.sum(outputs * weights[..., None], axis=2)
