from tests.support.checkpoints import llama

_EXPERTS = {"model_type": "qwen3_moe", "head_dim": 8, "moe_intermediate_size": 20}
CONFIGS = {
    "qwen3-moe": llama(**_EXPERTS, num_experts=8, num_experts_per_tok=2, norm_topk_prob=True),
    "qwen3-moe-mixed": llama(
        **_EXPERTS,
        num_experts=5,
        num_experts_per_tok=3,
        num_hidden_layers=6,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
        use_sliding_window=True,
        sliding_window=7,
        attention_bias=True,
        hidden_act="gelu",
        tie_word_embeddings=False,
    ),
}
