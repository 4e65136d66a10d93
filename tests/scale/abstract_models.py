"""This module makes models of real sizes that have shapes and no arrays."""

import jax
import jax.numpy as jnp

from specjax_models.checkpoints.loading import ParsedConfig
from specjax_models.devices.backends import Backend
from specjax_models.nn.layers import Linear
from specjax_models.text.tokenizer import NoTokenizer
from specjax_models.transformer import Transformer
from tests.mesh.test_compile import Shapes


class Int8Shapes(Shapes):
    def linear(self, *arguments, **options):
        full = super().linear(*arguments, **options)
        shape = full.weight.get_value().shape
        weight, scale = jax.ShapeDtypeStruct(shape, jnp.int8), jax.ShapeDtypeStruct(shape[:2], "f4")
        return Linear(weight, scale, None, role=full.role, cut=full.cut, backend=full.backend)


def gpu_model(config, kernels, int8=False):
    parsed, backend = ParsedConfig.of("shapes", config, {}, NoTokenizer), Backend("cuda", kernels)
    weights = (Int8Shapes if int8 else Shapes)(parsed, backend)
    return Transformer(parsed.architecture, weights, card=parsed.card, backend=backend)
