"""This module reads the checkpoints of T5 and FLAN-T5, encoder-decoders with relative positions."""

from specjax_models.families.base import Config, Family
from specjax_models.files import CheckpointError
from specjax_models.nn.architecture import Architecture, Encoder
from specjax_models.nn.layers import ACTIVATIONS

# This counts the source and the output together. T5 itself has no limit, but decoding needs one.
CONTEXT_LENGTH = 16_384


def architecture(config: Config) -> Architecture:
    """Returns the architecture for a T5 config."""
    config.choice("is_encoder_decoder", True, [True])
    kinds = [prefix + name for prefix in ("", "gated-") for name in ACTIVATIONS]
    kind = config.choice("feed_forward_proj", "relu", kinds)
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    layers, width, heads = map(config.size, ["num_layers", "d_model", "num_heads"])
    tied = config.flag("tie_word_embeddings", True)
    buckets = config.size("relative_attention_num_buckets", 32)
    distance = config.size("relative_attention_max_distance", 128)
    if not 2 <= buckets // 2 < distance:
        raise CheckpointError(
            "config.json: relative_attention_num_buckets must be at least 4, and under twice "
            f"relative_attention_max_distance; they are {buckets} and {distance}"
        )
    return Architecture(
        vocab_size=config.size("vocab_size"),
        context_length=CONTEXT_LENGTH,
        layers=config.size("num_decoder_layers", layers),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=config.size("d_kv"),
        mlp_width=config.size("d_ff"),
        activation=config.choice("dense_act_fn", activation, ACTIVATIONS),
        gated_mlp=config.flag("is_gated_act", kind.startswith("gated-")),
        norm_epsilon=config.number("layer_norm_epsilon", 1e-6),
        tied_head=tied,
        # transformers 5 saves every T5 as tied, and tells the two kinds apart by this flag.
        feature_scale=width**-0.5 if config.flag("scale_decoder_outputs", tied) else 1.0,
        encoder=Encoder(layers, buckets, distance),
    )


def _attention(role: str, layer: str, name: str) -> dict[str, tuple[str, ...]]:
    """Returns the entries of `Family.modules` for one attention sublayer and its norm."""
    parts = {"q": "q", "kv": "kv", "out": "o"}
    projections = {f"{role}.{k}": tuple(f"{layer}.{name}.{p}" for p in v) for k, v in parts.items()}
    return {f"{role}.norm": (f"{layer}.layer_norm",), **projections}


def _stack(half: str, mlp_index: int) -> dict[str, tuple[str, ...]]:
    """Returns the entries of `Family.modules` for the "encoder" or the "decoder" `half`."""
    mlp = f"{half}.block.{{}}.layer.{mlp_index}"
    return {
        f"{half}.positions": (f"{half}.block.0.layer.0.SelfAttention.relative_attention_bias",),
        **_attention(f"{half}.attention", f"{half}.block.{{}}.layer.0", "SelfAttention"),
        f"{half}.mlp_norm": (f"{mlp}.layer_norm",),
        f"{half}.up": (f"{mlp}.DenseReluDense.wi",),
        f"{half}.gated_up": (f"{mlp}.DenseReluDense.wi_0", f"{mlp}.DenseReluDense.wi_1"),
        f"{half}.down": (f"{mlp}.DenseReluDense.wo",),
        f"{half}.final_norm": (f"{half}.final_layer_norm",),
    }


FAMILY = Family(
    architecture,
    defaults={
        "vocab_size": 32_128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "pad_token_id": 0,
        "eos_token_id": 1,
    },
    modules={
        "embedding": ("shared",),
        **_stack("encoder", mlp_index=1),
        **_stack("decoder", mlp_index=2),
        **_attention("cross", "decoder.block.{}.layer.1", "EncDecAttention"),
        "head": ("lm_head",),
    },
    embedding_copies=("encoder.embed_tokens", "decoder.embed_tokens"),
)
