"""This module has configs with the shapes of well-known models, for `sj.random_model`."""

from typing import Any


def llama(layers: int, width: int, mlp: int, *, tied: bool, **changes: int) -> dict[str, Any]:
    """Returns a Llama config of this size, with Llama 3's vocabulary and heads unless changed."""
    return {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rope_theta": 500_000,
        "tie_word_embeddings": tied,
        "eos_token_id": None,
    } | changes


LLAMA_1B = llama(16, 2048, 8192, tied=True)  # Llama 3.2
LLAMA_8B = llama(32, 4096, 14_336, tied=False)  # Llama 3
LLAMA_70B = llama(80, 8192, 28_672, tied=False, num_attention_heads=64)
