"""This module reads the checkpoints of gpt-oss.

Every layer has experts with biases and a clamped activation. Attention has sinks and YaRN, and a
sliding window in every other layer.
"""

import dataclasses

from specjax_models.families import llama, positions, qwen_moe
from specjax_models.families.base import Config
from specjax_models.nn.architecture import Architecture
from specjax_models.nn.experts import Experts

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def architecture(config: Config) -> Architecture:
    """Returns the architecture for a gpt-oss config."""
    if config.fields.get("rope_parameters") is None:
        config = Config({**config.fields, "rope_parameters": _YARN})
    a, bias = llama.common(config), config.flag("attention_bias", True)
    sliding = positions.sliding_layers(config, [i % 2 == 0 for i in range(a.layers)])
    counts = qwen_moe.counts(config, "num_experts", "num_local_experts")
    clamp = config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702)
    return dataclasses.replace(
        a,
        sinks=True,
        qkv_bias=bias,
        out_bias=bias,
        windows=positions.windows(config, sliding),
        feed_forwards=(Experts(*counts, a.mlp_width, "silu", bias=True, clamp=clamp),) * a.layers,
    )


FAMILY = dataclasses.replace(
    llama.FAMILY,
    architecture=architecture,
    defaults={
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    },
    modules={
        **llama.FAMILY.modules,
        **qwen_moe.MODULES,
        "router": ("layers.{}.mlp.router",),
        "sinks": ("layers.{}.self_attn.sinks",),
    },
    interleaved_experts=True,
)
