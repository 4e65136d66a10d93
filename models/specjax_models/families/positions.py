"""This module reads rotary positions and sliding windows from old and new forms of config.json."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from specjax_models.families.base import Config
from specjax_models.files import CheckpointError

FULL, SLIDING = "full_attention", "sliding_attention"


def rotary_frequencies(
    config: Config, head_dim: int, *, partial: bool = False, yarn: bool = False
) -> tuple[float, ...]:
    """Returns the rotary frequency of each pair of dimensions, in radians per position.

    Args:
        config: The model's config.
        head_dim: The size of a head.
        partial: Whether the family honours `partial_rotary_factor`, by which only the first
            dimensions of a head have frequencies. Otherwise that option is refused.
        yarn: Whether the caller applies `rotary_scale` too. Otherwise YaRN is refused.
    """
    key = "rope_scaling" if config.table("rope_scaling") else "rope_parameters"
    if config.table(key).keys() & {FULL, SLIDING}:
        raise CheckpointError(f"config.json: {key} by layer type is not supported for this model")
    rope = _rotary_fields(config)
    kinds = ["default", "linear", "llama3", "proportional", *["yarn"] * yarn]
    kind = rope.choice("rope_type", "default", kinds)
    if not partial and kind != "proportional":
        rope.choice("partial_rotary_factor", 1, [1])
    if (share := rope.number("partial_rotary_factor", 1)) > 1:
        raise CheckpointError(f"config.json has partial_rotary_factor = {share}, which is above 1")
    size = head_dim if kind == "proportional" else int(head_dim * share)
    if size % 2:
        what = "head size" if size == head_dim else "number of rotated dimensions"
        raise CheckpointError(f"config.json: rotary positions need an even {what}: {size}")
    frequencies = rope.number("rope_theta", 10_000) ** -(np.arange(0, size, 2) / size)
    match kind:
        case "linear":
            frequencies = frequencies / rope.number("factor")
        case "llama3":  # only frequencies with few turns in the original context are lowered
            turns = frequencies * _original_context(rope) / (2 * np.pi)
            band = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            frequencies = frequencies * np.interp(turns, band, (1 / rope.number("factor"), 1))
        case "proportional":  # the pairs span the whole head, and the slow ones stand still
            turning = np.arange(size // 2) < int(share * size // 2)
            frequencies = turning * frequencies / rope.number("factor", 1)
        case "yarn":
            _require_same_base(config, rope)
            frequencies = frequencies * _yarn_slowing(rope, size)
    return tuple(frequencies.tolist())


def rotary_scale(config: Config) -> float:
    """Returns YaRN's factor on the rotated dimensions of queries and keys, or 1 without YaRN."""
    rope = _rotary_fields(config)
    if rope.fields["rope_type"] != "yarn":
        return 1.0

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(_yarn_factor(rope), 1))

    usual = gain(1)
    if rope.fields.get("mscale") and rope.fields.get("mscale_all_dim"):
        usual = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    return rope.number("attention_factor", usual)


def context_length(config: Config) -> int:
    """Returns `max_position_embeddings`, or the context that YaRN stretches to if that is longer.

    Qwen's users turn YaRN on by adding `rope_scaling`, and leave the other field as it is.
    """
    stated, rope = config.size("max_position_embeddings"), _rotary_fields(config)
    if rope.fields["rope_type"] != "yarn":
        return stated
    return max(stated, round(_yarn_factor(rope) * _original_context(rope)))


def sliding_layers(config: Config, default: Sequence[bool]) -> Sequence[bool]:
    """Returns whether each layer has a sliding window: from `layer_types`, or else `default`."""
    return layers_of_type(config, SLIDING, default)


def layers_of_type(config: Config, wanted: str, default: Sequence[bool]) -> Sequence[bool]:
    """Returns whether `layer_types` gives each layer the `wanted` type rather than full attention.

    Any third type is refused. Without that field it returns `default`.
    """
    kinds = config.fields.get("layer_types")
    if kinds is None:
        return default
    if not isinstance(kinds, list) or len(kinds) != len(default):
        raise CheckpointError(f"config.json: layer_types must list all {len(default)} layers")
    entries = (Config({"layer_types": kind}) for kind in kinds)
    return [entry.choice("layer_types", None, [FULL, wanted]) == wanted for entry in entries]


def windows(config: Config, sliding: Sequence[bool]) -> tuple[int, ...] | None:
    """Returns each layer's window size, or None if no window is shorter than the context."""
    context = context_length(config)
    sizes = [min(config.size("sliding_window"), context) if has else context for has in sliding]
    return tuple(sizes) if min(sizes) < context else None


def _rotary_fields(config: Config) -> Config:
    """Returns the config with its rotary settings at the top level, whichever form they have."""
    nested = config.table("rope_scaling") or config.table("rope_parameters")
    fields = {**config.fields, "rope_type": nested.get("type"), **nested}
    key = "original_max_position_embeddings"  # here the top level overrides the nested one
    return Config(fields | {key: config.fields.get(key) or nested.get(key)})


def _require_same_base(config: Config, rope: Config) -> None:
    """Raises if a `rope_scaling` that was added to a config hides the model's own `rope_theta`."""
    own = config.table("rope_parameters").get("rope_theta")
    is_restated = "rope_theta" in config.table("rope_scaling")
    if not is_restated and own not in (None, rope.number("rope_theta", 10_000)):
        raise CheckpointError(
            f"config.json: rope_scaling hides rope_parameters, with its rope_theta = {own!r:.20}; "
            "put YaRN's fields into rope_parameters instead"
        )


def _original_context(rope: Config) -> int:
    """Returns the context length before the rotary frequencies were scaled."""
    return rope.size("original_max_position_embeddings", rope.fields.get("max_position_embeddings"))


def _yarn_factor(rope: Config) -> float:
    """Returns how many times longer YaRN makes the context."""
    return rope.number("factor", rope.size("max_position_embeddings") / _original_context(rope))


def _yarn_slowing(rope: Config, size: int) -> Float[np.ndarray, " pairs"]:
    """Returns what YaRN (Peng et al., 2023) multiplies the frequencies of `size` dimensions by.

    Pairs that make over `beta_fast` turns in the original context keep their frequency. Those under
    `beta_slow` turns are slowed by the whole factor, and those between by a part of it.
    """
    if (base := rope.number("rope_theta", 10_000)) <= 1:
        raise CheckpointError(f"config.json has rope_theta = {base}, and YaRN needs more than 1")

    def pair_with(turns: float) -> float:
        return size / 2 * math.log(_original_context(rope) / (2 * math.pi * turns), base)

    first, last = pair_with(rope.number("beta_fast", 32)), pair_with(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    slowed = np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)
    return 1 - slowed + slowed / _yarn_factor(rope)
