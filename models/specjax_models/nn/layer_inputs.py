"""This module gives each layer an embedding of its own of the token, as the small Gemma 4s have."""

import dataclasses

from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from specjax_models.nn.kinds import Features, Matrix, Parts, Scale, Shape, Site
from specjax_models.nn.layers import ACTIVATIONS, Weights


@dataclasses.dataclass(frozen=True)
class LayerInput:
    """A `LayerInput` is the kind of a layer's third update, which mixes in its own embedding.

    Attributes:
        size: The width of one layer's embedding.
        activation: The activation of the gate that the residual stream puts on it.
    """

    size: int
    activation: str

    def parts(self, width: int) -> dict[str, Shape]:
        """Returns the shapes of the gate, of the matrix back to the stream, and of its norm."""
        return {
            "input_gate": Matrix(width, (self.size,)),
            "input_out": Matrix(self.size, (width,)),
            "input_out_norm": Scale(width),
        }

    def __call__(self, parts: Parts, x: Features, site: Site) -> Features:
        """Returns the update of the residual stream `x`."""
        assert site.layer_inputs is not None
        gate = ACTIVATIONS[self.activation](parts["input_gate"](x, site.live))
        gated = gate * site.layer_inputs[:, :, site.layer]
        return parts["input_out_norm"](parts["input_out"](gated, site.live))


class LayerEmbeddings(nnx.Module):
    """`LayerEmbeddings` holds the weights that give a token's embeddings for all layers at once."""

    def __init__(
        self, weights: Weights, vocab_size: int, width: int, layers: int, size: int
    ) -> None:
        self.table = weights.linear("per_layer.embedding", layers * size, vocab_size)
        self.projection = weights.linear("per_layer.projection", width, layers * size)
        self.norm = weights.norm("per_layer.norm", size)
        self.size = size

    def __call__(
        self, tokens: Int[Array, "batch width"], x: Features, live: Bool[Array, "batch width"]
    ) -> Float[Array, "batch width layers size"]:
        """Returns a mix of the tokens' rows of the table and a projection of their embeddings."""
        shape = (*tokens.shape, -1, self.size)
        projected = self.norm(self.projection(x, live).reshape(shape) * x.shape[-1] ** -0.5)
        return (projected + self.table.lookup(tokens).reshape(shape) * self.size**0.5) * 0.5**0.5
