from tests.support.checkpoints import llama

_TOKENS = {"bos_token_id": None, "pad_token_id": None}
CONFIGS = {
    "smollm3": llama(
        model_type="smollm3", num_hidden_layers=3, no_rope_layers=[1, 0, 1], **_TOKENS
    ),
    "smollm3-windows": llama(
        model_type="smollm3",
        no_rope_layer_interval=2,
        use_sliding_window=True,
        sliding_window=5,
        rope_theta=2_000_000,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=False,
        **_TOKENS,
    ),
}
