"""This module describes a model's architecture, in the same terms for every family."""

import dataclasses
from collections.abc import Sequence

from specjax_models.nn.kinds import FeedForward, Mixer
from specjax_models.nn.layer_inputs import LayerInput


@dataclasses.dataclass(frozen=True)
class Encoder:
    """An `Encoder` holds the sizes that only an encoder-decoder has.

    They are the encoder's number of layers, and the buckets of relative distances by which both the
    encoder and the decoder bias their attention.
    """

    layers: int
    buckets: int
    max_distance: int  # all distances from this one on share the last bucket


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """An `Architecture` holds a transformer's sizes and options, as read from its config.json."""

    vocab_size: int
    context_length: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    activation: str
    gated_mlp: bool
    norm_epsilon: float
    tied_head: bool
    # These have one entry per layer.
    query_scales: tuple[float, ...] | None = None
    rotary_frequencies: tuple[tuple[float, ...], ...] | None = None  # None for learned positions
    windows: tuple[int, ...] | None = None  # how many positions a token sees, with its own
    # A layer whose entry is None has the attention, or the MLP, that the other fields describe.
    mixers: tuple[Mixer | None, ...] | None = None
    feed_forwards: tuple[FeedForward | None, ...] | None = None

    layer_norm: bool = False  # layer norm if true, and RMS norm if false
    norm_offset: float = 0.0  # added to the stored scale of each norm
    head_norms: bool = False  # whether each head of the queries and the keys is normalised
    post_norms: bool = False  # whether the outputs of attention and the MLP are normalised
    mlp_norm: bool = True  # if false, the feed-forward gets the residual stream without a norm
    layer_input: LayerInput | None = None  # a third update, from an embedding for each layer
    layer_scales: bool = False  # whether a learned number scales the stream after each layer
    parallel_residual: bool = False  # whether both halves of a layer read its input
    rotary_scale: float = 1.0  # multiplies the rotated dimensions of queries and keys
    attention_gate: bool = False  # whether each head's output is scaled by a projected gate
    sinks: bool = False  # whether each head has a learned logit in its softmax
    qkv_by_head: bool = False  # whether each head's query, key and value are stored side by side
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0  # multiplies the input embeddings
    feature_scale: float = 1.0  # multiplies an encoder-decoder's final features
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    encoder: Encoder | None = None  # None for a decoder-only model

    def __post_init__(self) -> None:
        for name in "mixers", "feed_forwards":
            if (given := getattr(self, name)) is not None and len(given) != self.layers:
                raise ValueError(f"{name} has {len(given)} entries for {self.layers} layers")

    def head_dim_of(self, layers: Sequence[int] | None) -> int:
        """Returns the size of a head in layers that share a stack, which for None are all."""
        mixer = self.mixers[layers[0] if layers else 0] if self.mixers else None
        return getattr(mixer, "head_dim", self.head_dim)

    @property
    def sliding_windows(self) -> tuple[int | None, ...]:
        """Returns each layer's window, or None for a layer that sees the whole text."""
        windows = self.windows or (self.context_length,) * self.layers
        return tuple(window if window < self.context_length else None for window in windows)
