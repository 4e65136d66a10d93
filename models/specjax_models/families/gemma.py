"""This module reads the checkpoints of Gemma 3.

Gemma 3 adds to Llama norms on queries and keys, norms after attention and the MLP, and
sliding-window layers between the global ones.
"""

import dataclasses

from specjax_models.families import llama, positions
from specjax_models.families.base import Config, Family
from specjax_models.families.positions import FULL, SLIDING
from specjax_models.files import CheckpointError
from specjax_models.nn.architecture import Architecture
from specjax_models.nn.layers import ACTIVATIONS

_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}


def architecture(config: Config) -> Architecture:
    """Returns the architecture for the config of a text-only Gemma 3."""
    config.refuse("attn_logit_softcapping")
    config.choice("use_bidirectional_attention", False, [False])
    spelled_otherwise = dict.fromkeys(["hidden_act", "rope_parameters", "rope_scaling"])
    a = llama.common(Config({**config.fields, **spelled_otherwise}))
    period = config.size("sliding_window_pattern", 6)
    sliding = positions.sliding_layers(config, [(i + 1) % period > 0 for i in range(a.layers)])
    everywhere, nearby = _rotary_frequencies(config, a.head_dim)
    bias, cap = config.flag("attention_bias", False), "final_logit_softcapping"
    return dataclasses.replace(
        a,
        activation=config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS),
        query_scales=(config.number("query_pre_attn_scalar", 256) ** -0.5,) * a.layers,
        rotary_frequencies=tuple(nearby if local else everywhere for local in sliding),
        windows=positions.windows(config, sliding),
        norm_offset=1.0,
        head_norms=True,
        post_norms=True,
        qkv_bias=bias,
        out_bias=bias,
        embedding_scale=a.width**0.5,
        logit_cap=None if config.fields.get(cap) is None else config.number(cap),
    )


def text_part(config: Config) -> Architecture:
    """Returns the architecture of the language model in a Gemma 3 that also has a vision tower."""
    tie = {"tie_word_embeddings": config.fields["tie_word_embeddings"]}
    text = Config({**_DEFAULTS, **config.table("text_config"), **tie})
    # transformers caps the logits only if it loads the text model alone, so the cap is ambiguous.
    text.refuse("final_logit_softcapping", "per_layer_config")
    text.choice("is_causal", True, [True])
    return architecture(text)


def _rotary_frequencies(config: Config, head_dim: int) -> list[tuple[float, ...]]:
    """Returns the rotary frequencies of the global layers, and those of the sliding-window ones.

    `rope_scaling` applies only to the global layers.
    """
    by_kind = Config(config.table("rope_parameters"))
    if by_kind.fields.keys() - {FULL, SLIDING}:
        raise CheckpointError(f"config.json: rope_parameters may hold only {FULL} and {SLIDING}")
    scaling = config.table("rope_scaling")
    scaling = {"rope_type": scaling["type"], **scaling} if "type" in scaling else scaling
    tables = [
        {"rope_theta": config.number("rope_theta", 1e6), **by_kind.table(FULL), **scaling},
        {"rope_theta": config.number("rope_local_base_freq", 1e4), **by_kind.table(SLIDING)},
    ]
    flat = ({**config.fields, "rope_parameters": None, "rope_scaling": rope} for rope in tables)
    return [positions.rotary_frequencies(Config(fields), head_dim) for fields in flat]


FAMILY = Family(
    architecture,
    defaults=_DEFAULTS,
    modules={
        **llama.FAMILY.modules,
        "out_norm": ("layers.{}.post_attention_layernorm",),
        "mlp_norm": ("layers.{}.pre_feedforward_layernorm",),
        "down_norm": ("layers.{}.post_feedforward_layernorm",),
    },
    prefixes=("model.",),
)
WITH_VISION = dataclasses.replace(
    FAMILY,
    architecture=text_part,
    defaults={"tie_word_embeddings": True, "eos_token_id": 1},
    prefixes=("model.", "language_model.", "model."),
)
