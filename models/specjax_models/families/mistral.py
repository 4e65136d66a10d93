"""This module reads the checkpoints of Mistral, which is Llama with a sliding window."""

import dataclasses

from specjax_models.families import llama, positions
from specjax_models.families.base import Config
from specjax_models.nn.architecture import Architecture


def architecture(config: Config) -> Architecture:
    """Returns the architecture for a Mistral config."""
    a, has_window = llama.common(config), config.fields["sliding_window"] is not None
    sliding = positions.sliding_layers(config, [has_window] * a.layers)
    return dataclasses.replace(a, windows=positions.windows(config, sliding))


FAMILY = dataclasses.replace(
    llama.FAMILY,
    architecture=architecture,
    defaults={
        **llama.FAMILY.defaults,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
)
