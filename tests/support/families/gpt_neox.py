_SIZES = {
    "model_type": "gpt_neox",
    "vocab_size": 258,
    "hidden_size": 48,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 600,
    "eos_token_id": None,
}
CONFIGS = {
    "gpt-neox": _SIZES | {"rotary_pct": 0.5, "rotary_emb_base": 300, "layer_norm_eps": 0.01},
    "gpt-neox-sequential": _SIZES
    | {
        "num_attention_heads": 3,
        "use_parallel_residual": False,
        "attention_bias": False,
        "tie_word_embeddings": True,
        "hidden_act": "gelu_fast",
        "rope_scaling": {"type": "yarn", "factor": 2.0},  # on a quarter of each head
    },
}
