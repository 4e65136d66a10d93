"""This module reads the checkpoints of Qwen3-MoE: Qwen3 with experts in place of its MLPs."""

import dataclasses

from specjax_models.families import llama, positions, qwen
from specjax_models.families.base import Config
from specjax_models.files import CheckpointError
from specjax_models.nn.architecture import Architecture
from specjax_models.nn.experts import Experts
from specjax_models.nn.layers import ACTIVATIONS

#: The names of the experts' weights, in this family and in Qwen's later ones.
MODULES = {
    "router": ("layers.{}.mlp.gate",),
    "experts_up": ("layers.{}.mlp.experts.gate_up_proj",),
    "experts_down": ("layers.{}.mlp.experts.down_proj",),
    "shared_gate": ("layers.{}.mlp.shared_expert_gate",),
    "shared_up": tuple(f"layers.{{}}.mlp.shared_expert.{part}_proj" for part in ("gate", "up")),
    "shared_down": ("layers.{}.mlp.shared_expert.down_proj",),
}


def counts(config: Config, *keys: str) -> tuple[int, int]:
    """Returns the number of experts, from the first of `keys` that is set, and a token's share."""
    key = next((key for key in keys if config.fields.get(key) is not None), keys[-1])
    experts, chosen = config.size(key), config.size("num_experts_per_tok")
    if chosen > experts:
        raise CheckpointError(f"config.json: num_experts_per_tok = {chosen}, but {key} = {experts}")
    return experts, chosen


def experts(config: Config, *, renormalize: bool, shared: int = 0) -> Experts:
    """Returns the feed-forward that a Qwen config describes for its sparse layers."""
    sizes = (
        *counts(config, "num_local_experts", "num_experts"),
        config.size("moe_intermediate_size"),
    )
    activation = config.choice("hidden_act", "silu", ACTIVATIONS)
    return Experts(*sizes, activation, renormalize=renormalize, shared=shared)


def sparse_layers(config: Config, kind: Experts) -> tuple[Experts | None, ...]:
    """Returns `kind` for each layer that has experts, and None for each that has an MLP."""
    dense, step = config.fields.get("mlp_only_layers") or [], config.size("decoder_sparse_step", 1)
    if not isinstance(dense, list) or not all(type(layer) is int for layer in dense):
        raise CheckpointError(f"config.json: mlp_only_layers must list layers, not {dense!r:.40}")
    layers = range(config.size("num_hidden_layers"))
    return tuple(None if i in dense or (i + 1) % step else kind for i in layers)


def architecture(config: Config) -> Architecture:
    """Returns the architecture for a Qwen3-MoE config. A sliding window is on all of its layers."""
    a, bias = llama.common(config), config.flag("attention_bias", False)
    slides = (
        config.flag("use_sliding_window", False) and config.fields["sliding_window"] is not None
    )
    if list(positions.sliding_layers(config, [slides] * a.layers)) != [slides] * a.layers:
        config.refuse("layer_types")  # transformers would apply them to the cache but not the mask
    kind = experts(config, renormalize=config.flag("norm_topk_prob", False))
    return dataclasses.replace(
        a,
        head_norms=True,
        qkv_bias=bias,
        out_bias=bias,
        windows=positions.windows(config, [slides] * a.layers),
        feed_forwards=sparse_layers(config, kind),
    )


FAMILY = dataclasses.replace(
    qwen.QWEN2,
    architecture=architecture,
    defaults={
        **qwen.QWEN2.defaults,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    modules={**qwen.QWEN2.modules, **MODULES},
)
