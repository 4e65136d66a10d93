"""This module defines Gemma 4's mixture, in which experts run beside a dense MLP."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax_models.nn.experts import Experts
from specjax_models.nn.kinds import Features, Live, Parts, Scale, Shape, Values, unit_norm
from specjax_models.nn.mlp import MLP


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsBesideMLP(Experts):
    """`ExpertsBesideMLP` is a `FeedForward` that adds the normed outputs of experts and an `mlp`.

    The MLP, the router and the experts each have their own norm of the residual stream, so it takes
    the stream itself: its architecture has `mlp_norm=False`.
    """

    mlp: MLP

    def parts(self, width: int) -> dict[str, Shape]:
        """Returns the shapes of the experts, the MLP, and the norms and scales around them."""
        norms = ["mlp_norm", "mlp_out_norm", "experts_norm", "experts_out_norm"]
        return {
            **super().parts(width),
            **self.mlp.parts(width),
            **dict.fromkeys(norms, Scale(width)),
            "router_scale": Values((width,), fill=1.0),
            "expert_scales": Values((self.experts,), fill=1.0),
        }

    def routed(
        self, parts: Parts, x: Features, live: Live
    ) -> tuple[Features, Int[Array, " batch"]]:
        """Returns the update, and how many distinct experts each row's live tokens have chosen."""
        scale = parts["router_scale"]()[None, None, :] * x.shape[-1] ** -0.5
        routing = self.route(parts, unit_norm(parts["mlp_norm"], x) * scale, live)
        weights = routing.weights * parts["expert_scales"]()[jnp.maximum(routing.chosen, 0)]
        sparse = self.mix(parts, parts["experts_norm"](x), routing._replace(weights=weights))
        dense = self.mlp(parts, parts["mlp_norm"](x), live)
        update = parts["mlp_out_norm"](dense) + parts["experts_out_norm"](sparse)
        return update, routing.distinct(self.experts)
