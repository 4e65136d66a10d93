"""This module reads the checkpoints of GPT-NeoX and Pythia.

They have layer norm, biases, rotary positions on a part of each head, and as a rule attention and
the MLP side by side.
"""

import dataclasses

from specjax_models.families import llama
from specjax_models.families.base import Config, Family
from specjax_models.files import CheckpointError
from specjax_models.nn.architecture import Architecture


def architecture(config: Config) -> Architecture:
    """Returns the architecture for a GPT-NeoX config."""
    config.refuse("sliding_window")
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if width % heads:
        raise CheckpointError(f"config.json: {heads} heads do not divide a hidden_size of {width}")
    config.choice("head_dim", width // heads, [width // heads])
    in_llamas_words = {
        "rope_theta": config.number("rotary_emb_base", 10_000),
        "partial_rotary_factor": config.number("rotary_pct", 0.25),
        "rms_norm_eps": config.number("layer_norm_eps", 1e-5),
        "num_key_value_heads": heads,
    }
    bias = config.flag("attention_bias", True)
    return dataclasses.replace(
        llama.common(Config({**config.fields, **in_llamas_words}), partial_rotary=True),
        gated_mlp=False,
        layer_norm=True,
        parallel_residual=config.flag("use_parallel_residual", True),
        qkv_by_head=True,
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=True,
    )


FAMILY = Family(
    architecture,
    defaults={
        "vocab_size": 50_432,
        "hidden_size": 6144,
        "intermediate_size": 24_576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "max_position_embeddings": 2048,
        "hidden_act": "gelu",
    },
    modules={
        "embedding": ("embed_in",),
        "attention_norm": ("layers.{}.input_layernorm",),
        "qkv": ("layers.{}.attention.query_key_value",),
        "out": ("layers.{}.attention.dense",),
        "mlp_norm": ("layers.{}.post_attention_layernorm",),
        "up": ("layers.{}.mlp.dense_h_to_4h",),
        "down": ("layers.{}.mlp.dense_4h_to_h",),
        "final_norm": ("final_layer_norm",),
        "head": ("embed_out",),
    },
    prefixes=("gpt_neox.",),
    renames={r"^lm_head\.": "embed_out."},
    ignored=(r"layers\.\d+\.attention\.(masked_)?bias",),  # the causal mask
)
