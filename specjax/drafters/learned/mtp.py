"""This module implements the multi-token prediction module of DeepSeek-V3 (2024)."""

from typing import Any, ClassVar

import jax.numpy as jnp

from specjax.drafters.learned.features import FeatureLevel, Joined, Outputs
from specjax.drafters.learned.spec import Spec
from specjax_models.nn.decoder_layer import Stack
from specjax_models.nn.kinds import Features, Live
from specjax_models.nn.layers import Linear, Norm, Weights


class MTP(FeatureLevel):
    """`MTP` drafts with one multi-token prediction module, applied again for each further draft."""

    kind = "mtp"
    defaults: ClassVar = {"depth": 1}

    fc: Linear
    hidden_norm: Norm
    embedding_norm: Norm
    attention_norm: Norm
    final_norm: Norm

    @classmethod
    def parts(cls, spec: Spec, weights: Weights) -> dict[str, Any]:
        """Returns the decoder layer, the linear map that joins a token with a state, and norms."""
        a, roles = spec.architecture, ("hidden", "embedding", "attention", "final")
        norms = {f"{role}_norm": weights.norm(f"{role}_norm", a.width) for role in roles}
        fc = weights.linear("fc", 2 * a.width, a.width)
        return {"stack": Stack(a, weights), "fc": fc, **norms}

    def join(self, state: Features, embedded: Features, live: Live) -> Joined:
        """Returns a projection of the normed state and embedding, and its norm for attention."""
        both = jnp.concatenate([self.hidden_norm(state), self.embedding_norm(embedded)], axis=-1)
        x = self.fc(both, live)
        return x, self.attention_norm(x)

    def finish(self, output: Outputs) -> Outputs:
        """Returns the output after the final norm."""
        return self.final_norm(output)
