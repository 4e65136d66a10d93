"""This module reads rotary positions and sliding windows from old and new forms of config.json."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specjax_models.families.base import Config
from specjax_models.files import CheckpointError

FULL, SLIDING = "full_attention", "sliding_attention"


def rotary_frequencies(config: Config, head_dim: int) -> tuple[float, ...]:
    """Returns the rotary frequency of each pair of dimensions, in radians per position."""
    if head_dim % 2:
        raise CheckpointError(f"config.json: rotary positions need an even head size: {head_dim}")
    key = "rope_scaling" if config.table("rope_scaling") else "rope_parameters"
    nested = config.table(key)
    if FULL in nested or SLIDING in nested:
        raise CheckpointError(f"config.json: {key} by layer type is not supported for this model")
    rope = Config({**config.fields, "rope_type": nested.get("type"), **nested})
    rope.choice("partial_rotary_factor", 1, [1])
    frequencies = rope.number("rope_theta", 10_000) ** -(np.arange(0, head_dim, 2) / head_dim)
    match rope.choice("rope_type", "default", ["default", "linear", "llama3"]):
        case "linear":
            frequencies = frequencies / rope.number("factor")
        case "llama3":  # only frequencies with few turns in the original context are lowered
            turns = frequencies * _original_context(config, nested) / (2 * np.pi)
            band = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            frequencies = frequencies * np.interp(turns, band, (1 / rope.number("factor"), 1))
    return tuple(frequencies.tolist())


def sliding_layers(config: Config, default: Sequence[bool]) -> Sequence[bool]:
    """Returns whether each layer has a sliding window: from `layer_types`, or else `default`."""
    kinds = config.fields.get("layer_types")
    if kinds is None:
        return default
    if not isinstance(kinds, list) or len(kinds) != len(default):
        raise CheckpointError(f"config.json: layer_types must list all {len(default)} layers")
    entries = (Config({"layer_types": kind}) for kind in kinds)
    return [entry.choice("layer_types", None, [FULL, SLIDING]) == SLIDING for entry in entries]


def windows(config: Config, sliding: Sequence[bool]) -> tuple[int, ...] | None:
    """Returns each layer's window size, or None if no window is shorter than the context."""
    context = config.size("max_position_embeddings")
    sizes = [min(config.size("sliding_window"), context) if has else context for has in sliding]
    return tuple(sizes) if min(sizes) < context else None


def _original_context(config: Config, nested: Mapping[str, Any]) -> int:
    """Returns the context length before Llama 3's scaling of the rotary frequencies."""
    key = "original_max_position_embeddings"  # here the top level overrides the nested one
    given = config.fields.get(key) or nested.get(key)
    return Config({key: given}).size(key, config.fields.get("max_position_embeddings"))
