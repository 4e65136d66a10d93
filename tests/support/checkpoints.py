"""This module writes tiny checkpoints from a seed. It needs only numpy and safetensors."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n"
    "  {% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}\n"
    "{{ m.role[0] }}:{% generation %}{{ m.content | trim }}{% endgeneration %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
BOS, EOS = 256, 257


def llama(**changes):
    return {
        "model_type": "llama",
        "vocab_size": 258,
        "hidden_size": 36,
        "intermediate_size": 50,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 600,
        "rope_theta": 100_000,
        "tie_word_embeddings": True,
        "eos_token_id": None,
    } | changes


def gpt2(**changes):
    return {
        "model_type": "gpt2",
        "vocab_size": 258,
        "n_embd": 21,
        "n_head": 3,
        "n_layer": 2,
        "n_positions": 200,
        "eos_token_id": None,
    } | changes


def gemma(**changes):
    special = {"model_type": "gemma3_text", "head_dim": 8, "query_pre_attn_scalar": 24}
    return llama(**special | {"sliding_window": 4, "rope_local_base_freq": 50} | changes)


def t5(**changes):
    return {
        "model_type": "t5",
        "vocab_size": 258,
        "d_model": 22,
        "d_kv": 5,
        "d_ff": 30,
        "num_heads": 3,
        "num_layers": 2,
        "decoder_start_token_id": 0,
        "eos_token_id": None,
    } | changes


FULL, SLIDING = "full_attention", "sliding_attention"
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": llama(),
    "llama-biased": llama(
        attention_bias=True,
        mlp_bias=True,
        head_dim=16,
        hidden_act="gelu",
        tie_word_embeddings=False,
        rope_scaling=LLAMA3_SCALING,
    ),
    "llama-linear": llama(rope_scaling={"type": "linear", "factor": 4.0}, rms_norm_eps=0.01),
    "gpt2": gpt2(),
    "gpt2-unusual": gpt2(
        n_inner=17,
        activation_function="relu",
        scale_attn_weights=False,
        scale_attn_by_inverse_layer_idx=True,
        tie_word_embeddings=False,
    ),
    "three-tokens": llama(vocab_size=3, max_position_embeddings=8, tie_word_embeddings=False),
}
FAMILIES = {
    "qwen2": llama(
        model_type="qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1
    ),
    "qwen3": llama(model_type="qwen3", head_dim=10, attention_bias=True, sliding_window=4),
    "mistral": llama(model_type="mistral", sliding_window=5, tie_word_embeddings=False),
    "gemma3": gemma(
        num_hidden_layers=3,
        sliding_window_pattern=2,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        final_logit_softcapping=6.0,
    ),
    "t5": t5(),
    "flan-t5": t5(
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        num_layers=3,
        num_decoder_layers=2,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=20,
        decoder_start_token_id=7,
    ),
    "llama3": llama(rope_scaling=LLAMA3_SCALING, original_max_position_embeddings=200),
    "qwen3-windows": llama(
        model_type="qwen3",
        head_dim=10,
        use_sliding_window=True,
        sliding_window=2,
        layer_types=[SLIDING, FULL],
    ),
    "mistral-alternating": llama(
        model_type="mistral", head_dim=6, sliding_window=66, layer_types=[FULL, SLIDING]
    ),
    "gemma3-with-vision": {
        "model_type": "gemma3",
        "eos_token_id": None,
        "mm_tokens_per_image": 1,
        "text_config": gemma(
            attention_bias=True,
            layer_types=[FULL, SLIDING],
            rope_parameters={
                FULL: LLAMA3_SCALING | {"rope_theta": 900},
                SLIDING: {"rope_theta": 9},
            },
        ),
        "vision_config": {
            "hidden_size": 4,
            "intermediate_size": 4,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 16,
        },
    },
}
CONFIGS |= FAMILIES


def shapes(config):
    """Returns the name and the shape of each tensor that transformers expects for a config."""
    kind = config["model_type"]
    if kind == "gemma3":
        return {f"language_model.{k}": v for k, v in shapes(config["text_config"]).items()}
    vocab, found = config["vocab_size"], {}

    def add(module, *shape, bias=None):
        found[f"{module}.weight"] = shape
        if bias:
            found[f"{module}.bias"] = (bias,)

    if kind == "gpt2":
        width, inner = config["n_embd"], config.get("n_inner", 4 * config["n_embd"])
        add("transformer.wte", vocab, width)
        add("transformer.wpe", config["n_positions"], width)
        add("transformer.ln_f", width, bias=width)
        for i in range(config["n_layer"]):
            for norm in ("ln_1", "ln_2"):
                add(f"transformer.h.{i}.{norm}", width, bias=width)
            for name, inputs, outputs in [
                ("attn.c_attn", width, 3 * width),
                ("attn.c_proj", width, width),
                ("mlp.c_fc", width, inner),
                ("mlp.c_proj", inner, width),
            ]:
                add(f"transformer.h.{i}.{name}", inputs, outputs, bias=outputs)
    elif kind == "t5":
        width = config["d_model"]
        found |= t5_shapes(config)
    else:
        width, inner = config["hidden_size"], config["intermediate_size"]
        dim = config.get("head_dim", width // config["num_attention_heads"])
        q, kv = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
        add("model.embed_tokens", vocab, width)
        add("model.norm", width)
        for i in range(config["num_hidden_layers"]):
            for norm in ("input_layernorm", "post_attention_layernorm"):
                add(f"model.layers.{i}.{norm}", width)
            for name, outputs, inputs in [
                ("self_attn.q", q, width),
                ("self_attn.k", kv, width),
                ("self_attn.v", kv, width),
                ("self_attn.o", width, q),
                ("mlp.gate", inner, width),
                ("mlp.up", inner, width),
                ("mlp.down", width, inner),
            ]:
                biased = config.get("mlp_bias" if "mlp" in name else "attention_bias")
                biased = name[-2:] in (".q", ".k", ".v") if kind == "qwen2" else biased
                add(f"model.layers.{i}.{name}_proj", outputs, inputs, bias=biased and outputs)
            for part in "qk" if kind in ("qwen3", "gemma3_text") else ():
                add(f"model.layers.{i}.self_attn.{part}_norm", dim)
            for place in ("pre", "post") if kind == "gemma3_text" else ():
                add(f"model.layers.{i}.{place}_feedforward_layernorm", width)
    if not config.get("tie_word_embeddings", True):
        add("lm_head", vocab, width)
    return found


def t5_shapes(config):
    width, inner, hidden = config["d_model"], config["num_heads"] * config["d_kv"], config["d_ff"]
    ups = ["wi_0", "wi_1"] if "gated" in config.get("feed_forward_proj", "") else ["wi"]
    attention = dict.fromkeys("qkv", (inner, width)) | {"o": (width, inner)}
    mlp = dict.fromkeys(ups, (hidden, width)) | {"wo": (width, hidden)}
    found = {"shared": (config["vocab_size"], width)}
    for half, cross in ("encoder", {}), ("decoder", {"EncDecAttention": attention}):
        table = (config.get("relative_attention_num_buckets", 32), config["num_heads"])
        found[f"{half}.block.0.layer.0.SelfAttention.relative_attention_bias"] = table
        found[f"{half}.final_layer_norm"] = (width,)
        parts = {"SelfAttention": attention, **cross, "DenseReluDense": mlp}
        for i in range(config.get(f"num_{half}_layers", config["num_layers"])):
            for j, (part, matrices) in enumerate(parts.items()):
                layer = f"{half}.block.{i}.layer.{j}"
                found[f"{layer}.layer_norm"] = (width,)
                found |= {f"{layer}.{part}.{name}": shape for name, shape in matrices.items()}
    return {f"{module}.weight": shape for module, shape in found.items()}


def random_tensors(config, seed=0, noise=0.0):
    """Returns random weights. With `noise`, the model often agrees with the one without it."""
    rng, other = np.random.RandomState(seed), np.random.RandomState(seed + 1)  # frozen streams
    tensors = {}
    for name, shape in shapes(config).items():
        values = rng.standard_normal(shape) + noise * other.standard_normal(shape)
        is_norm = len(shape) == 1 and name.endswith("weight")
        tensors[name] = (is_norm + 0.25 * values).astype(np.float32)
        if config["model_type"].startswith(("gemma", "t5")):
            tensors[name] = livelier(name, tensors[name], offset=config["model_type"] != "t5")
    return tensors


def livelier(name, values, offset):
    """Rescales a tensor of a random Gemma or T5, which would otherwise repeat one token."""
    if name.endswith(("model.norm.weight", "decoder.final_layer_norm.weight")):
        values = 4 * (values - 1)
    values = values * (8 if name == "shared.weight" else 1)
    return values - (offset and "norm" in name)


def byte_tokenizer():
    """Returns a tokenizer.json in which each byte is a token, and a BOS starts each text."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocab = {chr(b if b in shown else 256 + hidden.index(b)): b for b in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": BOS, "content": "<s>", "special": True, **flags},
            {"id": EOS, "content": "</s>", "special": True, **flags},
        ],
        "pre_tokenizer": level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, {"Sequence": text}],
            "pair": [bos, {"Sequence": text}, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def write(folder, config, tensors=None, **files):
    """Writes a checkpoint and returns its folder. `files` are further JSON files by their stem."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = random_tensors(config) if tensors is None else tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for stem, fields in {"config": config, "tokenizer": byte_tokenizer(), **files}.items():
        (folder / f"{stem}.json").write_text(json.dumps(fields))
    return folder


def write_chat(folder, config, tensors=None, names_eos=False):
    """Writes a checkpoint that has a chat template.

    Unless the tokenizer `names_eos`, only the config's EOS ids stop a text.
    """
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    if not names_eos:
        tokens["chat_template"] = CHAT_TEMPLATE.replace("eos_token", repr(tokens.pop("eos_token")))
    return write(folder, config, tensors, tokenizer_config=tokens)


def write_table(folder, probabilities, **changes):
    """Writes a real Llama whose next token has the distribution `probabilities[last token]`."""
    table = np.array(probabilities, np.float64)
    size = table.shape[-1]
    table = np.broadcast_to(table, (size, size))
    config = llama(
        vocab_size=size,
        hidden_size=size,
        head_dim=2,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_hidden_layers=1,
        tie_word_embeddings=False,
        rms_norm_eps=1e-12,
        **{"max_position_embeddings": 32} | changes,
    )
    tensors = {name: np.zeros(shape) for name, shape in shapes(config).items()}
    tensors["model.embed_tokens.weight"] = np.eye(size)
    tensors["model.norm.weight"] = np.full(size, size**-0.5)
    tensors["lm_head.weight"] = np.log(table.T, where=table.T != 0, out=np.full_like(table, -1e4))
    return write(folder, config, {k: np.ascontiguousarray(v, "f4") for k, v in tensors.items()})


def counting(size=16):
    """Returns the table of probabilities in which 0 is followed by 1, 2, 3 and so on."""
    return np.roll(np.eye(size), 1, axis=1)
