"""A model's shape apart from any checkpoint's spelling of it, and where its weights come from."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Encoder:
    """What an encoder-decoder adds. Both of its halves bias attention by buckets of distances."""

    layers: int
    buckets: int
    max_distance: int  # from which on all distances share the last bucket


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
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
    rotary_frequencies: tuple[tuple[float, ...], ...] | None = None  # otherwise learned positions
    windows: tuple[int, ...] | None = None  # the positions that a token sees, its own included

    layer_norm: bool = False  # otherwise RMS norm
    norm_offset: float = 0.0  # added to the stored scale of each norm
    head_norms: bool = False  # on each head of the queries and the keys
    post_norms: bool = False  # on what attention and the MLP add to the residual stream
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    feature_scale: float = 1.0
    logit_cap: float | None = None
    encoder: Encoder | None = None

    @property
    def up_widths(self) -> tuple[int, ...]:
        return (self.mlp_width,) * (2 if self.gated_mlp else 1)
