"""This module defines what a layer is made of: a `Mixer` and a `FeedForward`.

Each is a frozen dataclass of sizes and options, called a *kind*. It holds no weights. Its `parts`
say which weights it needs, and it is called with those of one layer. So a kind need not know how
the weights are stored, or whether the layers are looped over or unrolled.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax_models.contract.model import Block
from specjax_models.devices.backends import Backend
from specjax_models.nn.layers import Layer, Linear, Norm, PlainArray, Weights

Features = Float[Array, "batch width features"]
Live = Bool[Array, "batch width"]


class Shape(Protocol):
    """A `Shape` says what one weight of a layer is. Layers with equal ones share a stack."""

    def read(self, weights: Weights, role: str) -> Any:
        """Returns the module of this shape, whose last argument is a layer's place in its stack."""


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A `Matrix` is the `Shape` of a `Linear`. Several `outputs` fuse several matrices into one."""

    inputs: int
    outputs: tuple[int, ...]
    bias: bool = False

    def read(self, weights: Weights, role: str) -> Linear:
        """Returns the linear map of a role."""
        return weights.linear(role, self.inputs, *self.outputs, bias=self.bias)


@dataclasses.dataclass(frozen=True)
class Scale:
    """A `Scale` is the `Shape` of a `Norm` for vectors of size `width`."""

    width: int

    def read(self, weights: Weights, role: str) -> Norm:
        """Returns the norm of a role."""
        return weights.norm(role, self.width)


@dataclasses.dataclass(frozen=True)
class Values:
    """`Values` is the `Shape` of a `PlainArray`, for which a family names a tensor, not a module.

    In a model with made-up weights, each value is `fill`, or else small and random.
    """

    shape: tuple[int, ...]
    fill: float | None = None

    def read(self, weights: Weights, role: str) -> PlainArray:
        """Returns the arrays of a role."""
        return weights.array(role, self.shape, self.fill)


@dataclasses.dataclass(frozen=True)
class Part:
    """A `Part` is one layer's share of a module, such as a `Linear`, that serves several layers."""

    module: Any
    place: Layer

    def __call__(self, *arguments: Array) -> Array:
        """Applies the module with this layer's weights."""
        return self.module(*arguments, self.place)


#: One layer's weights, by role.
Parts = Mapping[str, Part]


@dataclasses.dataclass(frozen=True)
class Site:
    """A `Site` tells a mixer where it runs.

    Attributes:
        backend: The model's back end.
        block: The tokens of the pass.
        live: Which of them are not padding.
        layer: The layer's index in the model, which may be traced.
        prepared: What the mixer's `prepare` returned for this pass.
        place: The layer's index among those in its cache, which may be traced.
        layer_inputs: The tokens' embeddings for each layer, if the model has such.
    """

    backend: Backend
    block: Block
    live: Live
    layer: Layer
    prepared: Any
    place: Layer
    layer_inputs: Float[Array, "batch width layers size"] | None = None


class Store(Protocol):
    """A `Store` says what a mixer keeps between passes. Layers with equal ones share a cache."""

    #: What that cache is called in a `CompositeCache`, and so in the names of its leaves.
    name: ClassVar[str]

    def empty(
        self, mixers: Sequence[Any], parts: Parts, backend: Backend, batch: int, capacity: int
    ) -> Any:
        """Returns an empty `BaseCache` with a place for each of the layers that have `mixers`.

        The cache has a field `length`, and a method `commit(backend, length, path)`. `parts` are
        the first of those layers' weights, which show how its heads are split over a mesh.
        """


@dataclasses.dataclass(frozen=True)
class Borrowed:
    """A mixer whose store is `Borrowed` gets the cache and the place of an earlier `layer`."""

    layer: int


class Mixer(Protocol):
    """A `Mixer` is the kind of a layer's first half, in which tokens read those before them."""

    @property
    def store(self) -> Store | Borrowed | None:
        """Returns what it keeps between passes, or None if it keeps nothing."""

    def parts(self, width: int) -> Mapping[str, Shape]:
        """Returns the weights that it needs by role, given the width of the residual stream."""

    def prepare(self, positions: Int[Array, "#batch width"]) -> Any:
        """Returns what all layers of this kind share in one pass, such as rotary angles."""

    def __call__(self, parts: Parts, x: Features, site: Site, cache: Any) -> tuple[Features, Any]:
        """Returns the update of the residual stream for its normed input `x`, and the new cache.

        The cache is that of its `store`. In `Transformer.forward` the block is the whole text and
        the cache is None, except that a borrower gets what its lender returned in place of one.
        """


class FeedForward(Protocol):
    """A `FeedForward` is the kind of a layer's second half, which treats each token by itself."""

    def parts(self, width: int) -> Mapping[str, Shape]:
        """Returns the weights that it needs by role, given the width of the residual stream."""

    def __call__(self, parts: Parts, x: Features, live: Live) -> Features:
        """Returns the update of the residual stream for its normed input `x`."""


@runtime_checkable
class Routed(Protocol):
    """A `Routed` feed-forward reads only some of its experts, and counts them."""

    def routed(
        self, parts: Parts, x: Features, live: Live
    ) -> tuple[Features, Int[Array, " batch"]]:
        """Returns its update, and how many distinct experts each row's live tokens chose."""


def place_among(layers: Sequence[int], layer: Layer) -> Layer:
    """Returns the place of a layer, whose index may be traced, among some layers in order."""
    if isinstance(layer, int):
        return layers.index(layer)
    if layers[-1] == len(layers) - 1:
        return layer
    return jnp.sum(jnp.array(layers, jnp.int32) < layer, dtype=jnp.int32)


def unit_norm(like: Part, x: Array) -> Array:
    """Returns the RMS norm of `x` with no scale, with the epsilon and the back end of a norm."""
    ones, norm = jnp.ones((1, x.shape[-1]), jnp.float32), like.module
    return Norm(ones, None, role=norm.role, epsilon=norm.epsilon, backend=norm.backend)(x)


def normed(parts: Parts, role: str, x: Array) -> Array:
    """Returns `x` after the norm of a role, or unchanged if the layer has no such norm."""
    return parts[role](x) if role in parts else x
