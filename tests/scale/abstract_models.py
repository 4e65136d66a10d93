"""This module makes models of real sizes that have shapes and no arrays."""

import dataclasses

import jax
import jax.numpy as jnp

from specjax_models.checkpoints.loading import ParsedConfig
from specjax_models.devices.backends import Backend
from specjax_models.encoder_decoder import EncoderDecoder
from specjax_models.families.base import Family
from specjax_models.nn import tensor_parallel
from specjax_models.nn.architecture import Architecture
from specjax_models.nn.layers import Linear, Norm
from specjax_models.nn.per_device import specs_of
from specjax_models.text.tokenizer import NoTokenizer
from specjax_models.transformer import Transformer


@dataclasses.dataclass(frozen=True)
class Shapes:
    """Implements `Weights` in bfloat16 or int8, with no arrays."""

    family: Family
    architecture: Architecture
    backend: Backend
    int8: bool = False
    layers: tuple[int, ...] | None = None

    def linear(self, role, inputs, *outputs, bias=False):
        placement, head_dim = self.backend.placement, self.architecture.head_dim
        cut = tensor_parallel.Cut.of(role, inputs, outputs, placement, head_dim)
        shape = (self._count(role), cut.row_shards * sum(cut.shares), inputs)
        weight = jax.ShapeDtypeStruct(shape, jnp.int8 if self.int8 else jnp.bfloat16)
        vector = jax.ShapeDtypeStruct(shape[:2], jnp.float32)
        arrays = (weight, vector if self.int8 else None, vector if bias else None)
        return Linear(*arrays, role=role, cut=cut, backend=self.backend, layers=self.layers)

    def norm(self, role, width):
        scale = jax.ShapeDtypeStruct((self._count(role), width), jnp.float32)
        return Norm(scale, None, role=role, epsilon=1e-5, backend=self.backend, layers=self.layers)

    def only(self, layers):
        return dataclasses.replace(self, layers=tuple(layers))

    def has_own_head(self):
        return not self.architecture.tied_head

    def _count(self, role):
        half = self.architecture.encoder if role.startswith("encoder.") else self.architecture
        return len(self.layers or range(half.layers)) if "{}" in self.family.modules[role][0] else 1


def abstract_model(config, backend, int8=False):
    parsed = ParsedConfig.of("shapes", config, {}, NoTokenizer)
    a = parsed.architecture
    placement = tensor_parallel.fitted(backend.placement, a, "shapes")
    backend = dataclasses.replace(backend, placement=placement)
    kind = EncoderDecoder if a.encoder else Transformer
    return kind(a, Shapes(parsed.family, a, backend, int8), card=parsed.card, backend=backend)


def gpu_model(config, kernels, int8=False):
    return abstract_model(config, Backend("cuda", kernels), int8)


def placed(tree, mesh, rows=None):
    """Returns the shapes of a tree on a mesh. `rows` is the axis that splits its rows, if any."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda tree: tree, tree))
    return structure.unflatten(
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))
        for x, spec in zip(leaves, specs_of(tree, rows), strict=True)
    )
