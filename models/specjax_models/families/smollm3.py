"""This module reads the checkpoints of SmolLM3, which is Llama without rotary in some layers."""

import dataclasses

from specjax_models.families import llama, positions
from specjax_models.families.base import Config
from specjax_models.files import CheckpointError
from specjax_models.nn.architecture import Architecture


def architecture(config: Config) -> Architecture:
    """Returns the architecture for a SmolLM3 config."""
    a, bias = llama.common(config), config.flag("attention_bias", False)
    assert a.rotary_frequencies
    rotated = _rotated_layers(config, a.layers)
    used = config.flag("use_sliding_window", False) and config.fields["sliding_window"] is not None
    sliding = positions.sliding_layers(config, [used and not has for has in rotated])
    if any(sliding):
        config.choice("use_sliding_window", False, [True])
    return dataclasses.replace(
        a,
        rotary_frequencies=tuple(a.rotary_frequencies[0] if has else () for has in rotated),
        windows=positions.windows(config, sliding),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=config.flag("mlp_bias", False),
    )


def _rotated_layers(config: Config, layers: int) -> list[bool]:
    """Returns whether each layer has rotary positions. In `no_rope_layers`, 1 means that it has."""
    flags = config.fields.get("no_rope_layers")
    if flags is None:
        return [(i + 1) % config.size("no_rope_layer_interval", 4) > 0 for i in range(layers)]
    if not isinstance(flags, list) or len(flags) < layers or any(f not in (0, 1) for f in flags):
        raise CheckpointError(f"config.json: no_rope_layers must give 0 or 1 for {layers} layers")
    return [bool(flag) for flag in flags[:layers]]


FAMILY = dataclasses.replace(
    llama.FAMILY,
    architecture=architecture,
    defaults={
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 11_008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2_000_000,
        "sliding_window": None,
        "tie_word_embeddings": True,
    },
)
