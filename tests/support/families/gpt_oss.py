from tests.support.checkpoints import llama

CONFIGS = {
    "gpt-oss": llama(
        model_type="gpt_oss",
        head_dim=8,
        intermediate_size=22,
        num_local_experts=6,
        num_experts_per_tok=2,
        sliding_window=5,
        swiglu_limit=1.5,
        tie_word_embeddings=False,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 12.5,
            "truncate": False,
            "original_max_position_embeddings": 48,
        },
    ),
}
