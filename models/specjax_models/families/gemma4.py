"""This module reads the checkpoints of Gemma 4, and of its unified variant.

Its global layers have other heads than its sliding-window ones. Its last layers may read the keys
and values of earlier ones, each layer may have an embedding of its own, and experts may run beside
the MLP.
"""

import dataclasses
from typing import Any

from specjax_models.families import gemma, llama, positions
from specjax_models.families.base import Config, Family
from specjax_models.families.positions import FULL, SLIDING
from specjax_models.files import CheckpointError
from specjax_models.nn.architecture import Architecture
from specjax_models.nn.experts_beside_mlp import ExpertsBesideMLP
from specjax_models.nn.kinds import FeedForward
from specjax_models.nn.layer_inputs import LayerInput
from specjax_models.nn.layers import ACTIVATIONS
from specjax_models.nn.mlp import MLP
from specjax_models.nn.sharing_attention import SharingAttention

_ROTARY = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def architecture(config: Config) -> Architecture:
    """Returns the architecture for the config of a Gemma 4's text model."""
    config.refuse("attn_logit_softcapping", "rope_scaling")
    config.choice("use_bidirectional_attention", "vision", ["vision"])  # text stays causal
    a = llama.common(Config({**config.fields, "hidden_act": None, "rope_parameters": None}))
    activation = config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)
    sliding = positions.sliding_layers(config, [(i + 1) % 6 > 0 for i in range(a.layers)])
    sliding = [*sliding[:-1], False]  # transformers makes the last layer global, whatever is listed
    a = dataclasses.replace(a, activation=activation, windows=positions.windows(config, sliding))
    mixers, cap = _mixers(config, a, sliding), "final_logit_softcapping"
    size = config.index("hidden_size_per_layer_input", 0)
    if size:
        config.choice("vocab_size_per_layer_input", None, [a.vocab_size])
    return dataclasses.replace(
        a,
        mixers=mixers,
        feed_forwards=tuple(_feed_forward(config, a, mixer) for mixer in mixers),
        post_norms=True,
        mlp_norm=not config.flag("enable_moe_block", False),
        layer_input=LayerInput(size, activation) if size else None,
        layer_scales=True,
        embedding_scale=a.width**0.5,
        logit_cap=None if config.fields.get(cap) is None else config.number(cap),
    )


def unified(config: Config) -> Architecture:
    """Returns the architecture of a unified Gemma 4, which has no experts or layer embeddings."""
    config.choice("enable_moe_block", False, [False])
    config.choice("hidden_size_per_layer_input", 0, [0])
    return architecture(config)


def _mixers(config: Config, a: Architecture, sliding: list[bool]) -> tuple[SharingAttention, ...]:
    """Returns each layer's attention. A sharing layer borrows from the last owner of its type."""
    owners = a.layers - config.index("num_kv_shared_layers", 0)
    keys_as_values, bias = (config.flag(k, False) for k in ("attention_k_eq_v", "attention_bias"))
    rotary = Config(config.table("rope_parameters") or _ROTARY)
    mixers: list[SharingAttention] = []
    last_owner: dict[bool, int] = {}
    for i, (own, is_sliding) in enumerate(zip(_by_layer(config, sliding), sliding, strict=True)):
        if i >= owners:
            if is_sliding not in last_owner:
                raise CheckpointError(
                    f"config.json: num_kv_shared_layers leaves layer {i} no earlier layer of its "
                    "type to share with"
                )
            mixers.append(dataclasses.replace(mixers[j := last_owner[is_sliding]], lender=j))
            continue
        kind, last_owner[is_sliding] = SLIDING if is_sliding else FULL, i
        head_dim = own.size("head_dim", a.head_dim)
        if a.heads % (kv_heads := own.size("num_key_value_heads", a.kv_heads)):
            raise CheckpointError(f"config.json: {a.heads} heads cannot share {kv_heads} K/V heads")
        if not rotary.table(kind):
            raise CheckpointError(f"config.json: rope_parameters has no {kind}")
        rope = Config({**config.fields, "rope_parameters": rotary.table(kind)})
        mixer = SharingAttention(
            heads=a.heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            query_scales=(1.0,) * a.layers,
            rotary_frequencies=positions.rotary_frequencies(rope, head_dim),
            window=a.sliding_windows[i],
            qkv_bias=bias,
            out_bias=bias,
            keys_as_values=keys_as_values and not is_sliding,
        )
        mixers.append(mixer)
    return tuple(mixers)


def _by_layer(config: Config, sliding: list[bool]) -> list[Config]:
    """Returns the fields that each layer overrides, from the new or the old form of the config."""
    if "per_layer_config" not in config.fields:
        wide: dict[str, Any] = {"head_dim": config.size("global_head_dim", 512)}
        if config.flag("attention_k_eq_v", False):
            wide["num_key_value_heads"] = config.fields.get("num_global_key_value_heads")
        return [Config({} if is_sliding else wide) for is_sliding in sliding]
    table, found = Config(config.table("per_layer_config")), [Config({})] * len(sliding)
    for key in table.fields:
        if not key.isdecimal() or int(key) >= len(sliding):
            raise CheckpointError(f"config.json: per_layer_config has {key!r}, which is no layer")
        for name in table.table(key).keys() - {"head_dim", "num_key_value_heads"}:
            raise CheckpointError(f"config.json: {name} in per_layer_config is not supported")
        found[int(key)] = Config(table.table(key))
    return found


def _feed_forward(config: Config, a: Architecture, mixer: SharingAttention) -> FeedForward:
    """Returns the feed-forward of a layer. One that shares its K/V may have twice the width."""
    is_wide = config.flag("use_double_wide_mlp", False) and mixer.lender is not None
    mlp = MLP(a.mlp_width * (1 + is_wide), a.activation, gated=True)
    if not config.flag("enable_moe_block", False):
        return mlp
    experts, chosen = config.size("num_experts"), config.size("top_k_experts")
    if chosen > experts:
        raise CheckpointError(f"config.json: top_k_experts = {chosen}, but num_experts = {experts}")
    hidden = config.size("moe_intermediate_size")
    return ExpertsBesideMLP(experts, chosen, hidden, a.activation, mlp=mlp)


def _unused(config: Config) -> tuple[str, ...]:
    """Returns patterns for the K/V weights that a file may keep for the layers that borrow."""
    layers, shared = config.size("num_hidden_layers"), config.index("num_kv_shared_layers", 0)
    return tuple(rf"layers\.{i}\.self_attn\.[kv]_.*" for i in range(layers - shared, layers))


_PROJECTIONS = llama.FAMILY.modules["qkv"]
_DEFAULTS = {**gemma.FAMILY.defaults, "vocab_size": 262_144, "num_hidden_layers": 30}
FAMILY = Family(
    architecture,
    defaults={
        **_DEFAULTS,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
    },
    modules={
        **gemma.FAMILY.modules,
        "q": _PROJECTIONS[:1],
        "qk": _PROJECTIONS[:2],
        "layer_scale": ("layers.{}.layer_scalar",),
        "per_layer.embedding": ("embed_tokens_per_layer",),
        "per_layer.projection": ("per_layer_model_projection",),
        "per_layer.norm": ("per_layer_projection_norm",),
        "input_gate": ("layers.{}.per_layer_input_gate",),
        "input_out": ("layers.{}.per_layer_projection",),
        "input_out_norm": ("layers.{}.post_per_layer_input_norm",),
        "router": ("layers.{}.router.proj",),
        "router_scale": ("layers.{}.router.scale",),
        "expert_scales": ("layers.{}.router.per_expert_scale",),
        "experts_up": ("layers.{}.experts.gate_up_proj",),
        "experts_down": ("layers.{}.experts.down_proj",),
        "experts_norm": ("layers.{}.pre_feedforward_layernorm_2",),
        "experts_out_norm": ("layers.{}.post_feedforward_layernorm_2",),
        "mlp_out_norm": ("layers.{}.post_feedforward_layernorm_1",),
    },
    prefixes=("model.",),
    ignored=_unused,
    reads=("per_layer_config",),
)
UNIFIED = dataclasses.replace(
    FAMILY,
    architecture=unified,
    defaults={**_DEFAULTS, "sliding_window": 1024, "max_position_embeddings": 262_144},
)
