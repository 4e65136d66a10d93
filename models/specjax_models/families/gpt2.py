"""This module reads the checkpoints of GPT-2, with learned positions, layer norm and biases."""

from specjax_models.families.base import Config, Family
from specjax_models.files import CheckpointError
from specjax_models.nn.architecture import Architecture
from specjax_models.nn.layers import ACTIVATIONS


def architecture(config: Config) -> Architecture:
    """Returns the architecture for a GPT-2 config."""
    layers, width, heads = config.size("n_layer"), config.size("n_embd"), config.size("n_head")
    if width % heads:
        raise CheckpointError(f"config.json: n_head = {heads} does not divide n_embd = {width}")
    config.choice("add_cross_attention", False, [False])
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    return Architecture(
        vocab_size=config.size("vocab_size"),
        context_length=config.size("n_positions", 1024),
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp_width=config.size("n_inner", 4 * width),
        activation=config.choice("activation_function", "gelu_new", ACTIVATIONS),
        gated_mlp=False,
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        query_scales=tuple(scale / (i + 1) if by_depth else scale for i in range(layers)),
        tied_head=config.flag("tie_word_embeddings", True),
    )


FAMILY = Family(
    architecture,
    defaults={
        "vocab_size": 50_257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
    },
    modules={
        "embedding": ("wte",),
        "positions": ("wpe",),
        "attention_norm": ("h.{}.ln_1",),
        "qkv": ("h.{}.attn.c_attn",),
        "out": ("h.{}.attn.c_proj",),
        "mlp_norm": ("h.{}.ln_2",),
        "up": ("h.{}.mlp.c_fc",),
        "down": ("h.{}.mlp.c_proj",),
        "final_norm": ("ln_f",),
        "head": ("lm_head",),
    },
    prefixes=("transformer.",),
    transposed=True,
)
