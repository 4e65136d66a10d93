"""The Llama architecture, SmolLM2's too: rotary positions, RMS norm and a gated MLP."""

import numpy as np

from specjax_models.families.base import Config, Family
from specjax_models.files import CheckpointError
from specjax_models.transformer import ACTIVATIONS, Architecture


def architecture(config: Config) -> Architecture:
    layers, width = config.size("num_hidden_layers"), config.size("hidden_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", width // heads)
    if heads % kv_heads:
        raise CheckpointError(f"config.json: {heads} heads cannot share {kv_heads} K/V heads")
    return Architecture(
        vocab_size=config.size("vocab_size"),
        context_length=config.size("max_position_embeddings", 2048),
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=config.size("intermediate_size"),
        activation=config.choice("hidden_act", "silu", ACTIVATIONS),
        gated_mlp=True,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        layer_norm=False,
        attention_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
        query_scales=(head_dim**-0.5,) * layers,
        rotary_frequencies=rotary_frequencies(config, head_dim),
        tied_head=config.flag("tie_word_embeddings", False),
    )


def rotary_frequencies(config: Config, head_dim: int) -> tuple[float, ...]:
    """Radians per position for each pair of dimensions, from old and new spellings alike."""
    if head_dim % 2:
        raise CheckpointError(f"config.json: rotary positions need an even head size: {head_dim}")
    nested = config.table("rope_scaling") or config.table("rope_parameters")
    rope = Config({**config.fields, "rope_type": nested.get("type"), **nested})
    rope.choice("partial_rotary_factor", 1, [1])
    frequencies = rope.number("rope_theta", 10_000) ** -(np.arange(0, head_dim, 2) / head_dim)
    match rope.choice("rope_type", "default", ["default", "linear", "llama3"]):
        case "linear":
            frequencies = frequencies / rope.number("factor")
        case "llama3":  # pairs that turned often in the original context keep their speed
            turns = frequencies * rope.size("original_max_position_embeddings") / (2 * np.pi)
            band = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            frequencies = frequencies * np.interp(turns, band, (1 / rope.number("factor"), 1))
    return tuple(frequencies.tolist())


FAMILY = Family(
    architecture,
    modules={
        "embedding": ("embed_tokens",),
        "attention_norm": ("layers.{}.input_layernorm",),
        "qkv": tuple(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "out": ("layers.{}.self_attn.o_proj",),
        "mlp_norm": ("layers.{}.post_attention_layernorm",),
        "up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "down": ("layers.{}.mlp.down_proj",),
        "final_norm": ("norm",),
        "head": ("lm_head",),
    },
    prefix="model.",
)
