"""This module reads the checkpoints of Qwen2 and Qwen3.

Qwen2 is Llama with biases on queries, keys and values. Qwen3 has norms on queries and keys instead.
"""

import dataclasses

from specjax_models.families import llama, positions
from specjax_models.families.base import Config
from specjax_models.nn.architecture import Architecture


def qwen2(config: Config) -> Architecture:
    """Returns the architecture for a Qwen2 config."""
    return dataclasses.replace(_common(config), qkv_bias=True)


def qwen3(config: Config) -> Architecture:
    """Returns the architecture for a Qwen3 config."""
    bias = config.flag("attention_bias", False)
    return dataclasses.replace(_common(config), head_norms=True, qkv_bias=bias, out_bias=bias)


def _common(config: Config) -> Architecture:
    """Returns Llama's architecture with Qwen's optional sliding windows on the later layers."""
    a = llama.common(config)
    used = config.flag("use_sliding_window", False) and config.fields["sliding_window"] is not None
    full = config.index("max_window_layers", 28) if used else a.layers
    sliding = positions.sliding_layers(config, [i >= full for i in range(a.layers)])
    if any(sliding):
        config.choice("use_sliding_window", False, [True])
    return dataclasses.replace(a, windows=positions.windows(config, sliding))


_DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 22_016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
}
QWEN2 = dataclasses.replace(llama.FAMILY, architecture=qwen2, defaults=_DEFAULTS)
QWEN3 = dataclasses.replace(QWEN2, architecture=qwen3, defaults={**_DEFAULTS, "head_dim": 128})
