"""This module reads the checkpoints of Llama and SmolLM2, on which other families build.

They have rotary positions, RMS norm and a gated MLP.
"""

import dataclasses

from specjax_models.families import positions
from specjax_models.families.base import Config, Family
from specjax_models.files import CheckpointError
from specjax_models.nn.architecture import Architecture
from specjax_models.nn.layers import ACTIVATIONS


def common(config: Config, *, partial_rotary: bool = False) -> Architecture:
    """Returns the architecture that Llama and its relatives share, without biases or windows.

    `partial_rotary_factor` is refused unless the family has `partial_rotary`.
    """
    layers, width = config.size("num_hidden_layers"), config.size("hidden_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", width // heads)
    if heads % kv_heads:
        raise CheckpointError(f"config.json: {heads} heads cannot share {kv_heads} K/V heads")
    config.refuse("attention_chunk_size")
    frequencies = positions.rotary_frequencies(config, head_dim, partial=partial_rotary, yarn=True)
    return Architecture(
        vocab_size=config.size("vocab_size"),
        context_length=positions.context_length(config),
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_width=config.size("intermediate_size"),
        activation=config.choice("hidden_act", "silu", ACTIVATIONS),
        gated_mlp=True,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings", False),
        query_scales=(head_dim**-0.5,) * layers,
        rotary_frequencies=(frequencies,) * layers,
        rotary_scale=positions.rotary_scale(config),
    )


def architecture(config: Config) -> Architecture:
    """Returns the architecture for a Llama config. A sliding window is refused."""
    a, bias = common(config), config.flag("attention_bias", False)
    has_window = config.fields.get("sliding_window") is not None
    if positions.windows(config, positions.sliding_layers(config, [has_window] * a.layers)):
        config.refuse("sliding_window")  # transformers would apply it to the cache but not the mask
    mlp_bias = config.flag("mlp_bias", False)
    return dataclasses.replace(a, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)


FAMILY = Family(
    architecture,
    defaults={
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    },
    modules={
        "embedding": ("embed_tokens",),
        "attention_norm": ("layers.{}.input_layernorm",),
        "qkv": tuple(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "query_norm": ("layers.{}.self_attn.q_norm",),
        "key_norm": ("layers.{}.self_attn.k_norm",),
        "out": ("layers.{}.self_attn.o_proj",),
        "mlp_norm": ("layers.{}.post_attention_layernorm",),
        "up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "down": ("layers.{}.mlp.down_proj",),
        "final_norm": ("norm",),
        "head": ("lm_head",),
    },
    prefixes=("model.",),
)
