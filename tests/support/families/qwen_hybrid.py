from tests.support.checkpoints import llama

_TEXT = llama(
    model_type="qwen3_5_text",
    num_hidden_layers=4,
    intermediate_size=48,
    num_attention_heads=4,
    head_dim=16,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    linear_key_head_dim=8,
    linear_value_head_dim=6,
    full_attention_interval=3,
)
_SPARSE = _TEXT | {"model_type": "qwen3_5_moe_text", "num_experts": 8, "num_experts_per_tok": 2}
_SPARSE |= {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 12}
_SPARSE |= {"num_hidden_layers": 2, "full_attention_interval": 2}
del _SPARSE["intermediate_size"]
_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
_VISION |= {"out_hidden_size": 36, "num_position_embeddings": 4, "patch_size": 2}


def _with_vision(text, name):
    return {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [f"{name}ForConditionalGeneration"],
        "text_config": text | {"tie_word_embeddings": False},
        "vision_config": _VISION,
    }


CONFIGS = {
    "qwen3_5_text": _TEXT,
    # It has three taps, a key head for each value head, and too few key heads for four shards.
    "qwen3_5": _with_vision(
        _TEXT
        | {
            "num_hidden_layers": 3,
            "layer_types": ["full_attention", "linear_attention", "linear_attention"],
            "linear_conv_kernel_dim": 3,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_value_head_dim": 20,
            "attention_bias": True,
            "rope_parameters": _ROTARY | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
        },
        "Qwen3_5",
    ),
    "qwen3_5_moe_text": _SPARSE,
    "qwen3_5_moe": _with_vision(_SPARSE | {"num_experts": 5}, "Qwen3_5Moe"),
    "qwen3_next": _SPARSE
    | {
        "model_type": "qwen3_next",
        "num_hidden_layers": 3,
        "intermediate_size": 48,
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
        "tie_word_embeddings": False,
    },
}


def adjusted(name, values):
    """Spreads the heads' rates of decay, so that some remember the whole text and some nothing."""
    return 8 * values - 2 if name.endswith("A_log") else values
