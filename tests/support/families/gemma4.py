from tests.support.checkpoints import FULL, SLIDING, llama


def text(**changes):
    sizes = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "num_attention_heads": 4}
    return llama(model_type="gemma4_text", hidden_size_per_layer_input=0, **sizes) | changes


_ROTARY = {
    SLIDING: {"rope_type": "default", "rope_theta": 50},
    FULL: {"rope_type": "proportional", "rope_theta": 900, "partial_rotary_factor": 0.5},
}
_ALTERNATING = {"layer_types": [SLIDING, FULL] * 2, "num_hidden_layers": 4}
CONFIGS = {
    # Layers 3 and 4 read the second place of the windowed cache and the first of the global one.
    "gemma4": text(
        num_hidden_layers=5,
        layer_types=[SLIDING, FULL, SLIDING, SLIDING, FULL],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=6,
        vocab_size_per_layer_input=258,
        final_logit_softcapping=9.0,
    ),
    # All layers have equal heads, and so one store, whose first layer projects no values.
    "gemma4-experts": text(
        num_hidden_layers=3,
        layer_types=[FULL, SLIDING, FULL],
        global_head_dim=8,
        attention_k_eq_v=True,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=2,
        moe_intermediate_size=12,
    ),
    "gemma4-with-vision": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "eos_token_id": None,
        "tie_word_embeddings": False,
        "text_config": text(
            num_hidden_layers=3,
            layer_types=[FULL, SLIDING, SLIDING],  # the last one is made global
            per_layer_config={key: {"head_dim": 12, "num_key_value_heads": 4} for key in "02"},
            attention_bias=True,
            tie_word_embeddings=False,
            final_logit_softcapping=9.0,
        ),
        "vision_config": {
            "hidden_size": 4,
            "intermediate_size": 4,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "head_dim": 4,
            "patch_size": 2,
            "position_embedding_size": 4,
        },
    },
    "gemma4-unified": {
        "model_type": "gemma4_unified",
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "eos_token_id": None,
        "text_config": text(
            model_type="gemma4_unified_text",
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            rope_parameters=_ROTARY,
            **_ALTERNATING,
        ),
    },
}


def adjusted(name, values):
    """Attention has no scale, and a tied head would otherwise repeat the last token."""
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.7 * values
    if name.endswith("model.norm.weight"):
        return 4 * (values - 1)
    return 1 + 0.4 * (values - 1) if name.endswith("layer_scalar") else values
