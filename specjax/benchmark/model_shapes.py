"""This module makes a model that has the shapes of its weights, and no weights.

Its programs can be compiled while it takes no memory, and its weights then drawn on the device.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from specjax_models import Backend
from specjax_models.checkpoints.loading import Options, ParsedConfig, errors_naming
from specjax_models.nn.expert_linear import ExpertLinear
from specjax_models.nn.layers import Linear, Norm, PlainArray, is_quantizable
from specjax_models.nn.tensor_parallel import Cut
from specjax_models.text.tokenizer import NoTokenizer
from specjax_models.transformer import Transformer


def model_shapes(
    config: Mapping[str, Any], *, quantize: str | None = None, backend: str = "auto"
) -> Transformer:
    """Returns what `random_model` does, with a `jax.ShapeDtypeStruct` in place of each weight.

    Raises:
        ValueError: For an encoder-decoder, or a native back end, which packs its weights.
    """
    with errors_naming("shapes"):
        parsed = ParsedConfig.of("shapes", dict(config), {}, NoTokenizer)
    chosen = Options(quantize=quantize, backend=backend).backend_for(parsed.architecture, "shapes")
    if chosen.native or parsed.architecture.encoder:
        raise ValueError("shapes are made for a decoder-only model on XLA or Pallas kernels")
    card = dataclasses.replace(parsed.card, dtype=quantize or "bfloat16")
    weights = WeightShapes(parsed, chosen, quantize is not None)
    return Transformer(parsed.architecture, weights, card=card, backend=chosen)


@dataclasses.dataclass(frozen=True)
class WeightShapes:
    """`WeightShapes` implements `layers.Weights` in bfloat16 or int8, with no arrays."""

    parsed: ParsedConfig
    backend: Backend
    quantize: bool
    layers: tuple[int, ...] | None = None

    def linear(self, role: str, inputs: int, *outputs: int, bias: bool = False) -> Linear:
        return self._matrices(Linear, role, (), self._cut(role, inputs, outputs), bias)

    def experts(
        self, role: str, count: int, inputs: int, *outputs: int, bias: bool = False
    ) -> Linear:
        cut = self._cut(role, inputs, outputs).per_expert()
        return self._matrices(ExpertLinear, role, (count,), cut, bias)

    def norm(self, role: str, width: int) -> Norm:
        a, vector = self.parsed.architecture, self._stack(role, jnp.float32, width)
        bias = vector if a.layer_norm else None
        return Norm(
            vector,
            bias,
            role=role,
            epsilon=a.norm_epsilon,
            backend=self.backend,
            layers=self.layers,
        )

    def array(self, role: str, shape: tuple[int, ...], fill: float | None = None) -> PlainArray:
        stack = self._stack(role, jnp.float32, *shape)
        return PlainArray(stack, role=role, backend=self.backend, layers=self.layers)

    def only(self, layers: Sequence[int]) -> Self:
        return dataclasses.replace(self, layers=tuple(layers))

    def has_own_head(self) -> bool:
        return not self.parsed.architecture.tied_head

    def _cut(self, role: str, inputs: int, outputs: tuple[int, ...]) -> Cut:
        head_dim = self.parsed.architecture.head_dim_of(self.layers)
        return Cut.of(role, inputs, outputs, self.backend.placement, head_dim)

    def _matrices(
        self, kind: type[Linear], role: str, counts: tuple[int, ...], cut: Cut, bias: bool
    ) -> Linear:
        is_int8, rows = self.quantize and is_quantizable(role), cut.row_shards * sum(cut.shares)
        weight = self._stack(role, jnp.int8 if is_int8 else jnp.bfloat16, *counts, rows, cut.inputs)
        vector = self._stack(role, jnp.float32, *counts, rows)
        arrays = (weight, vector if is_int8 else None, vector if bias else None)
        return kind(*arrays, role=role, cut=cut, backend=self.backend, layers=self.layers)

    def _stack(self, role: str, dtype: Any, *shape: int) -> Any:
        a, is_layered = self.parsed.architecture, "{}" in self.parsed.family.modules[role][0]
        depth = a.encoder.layers if a.encoder and role.startswith("encoder.") else a.layers
        layers = len(self.layers or range(depth)) if is_layered else 1
        return jax.ShapeDtypeStruct((layers, *shape), dtype)
