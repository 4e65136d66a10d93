"""Tiny drafters in their published layouts, and float64 references that share nothing with specjax.

`LAYOUTS[name].write(folder, width, vocab, layers, seed=0)` writes a checkpoint for a target of that
size. The target needs seven layers or more, or EAGLE-3's three default states are not distinct.

`LAYOUTS[name].logits(folder, embedding, head, states, tokens, drafts)` gives the logits, over the
target's vocabulary, of the draft that follows `drafts`. `embedding` and `head` are the target's,
both [vocab, width]. `states` is [layers + 1, len(tokens) - 1, width]: entry i enters layer i, and
the last comes after the final norm. The target has not read the last of `tokens`.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

HEADS, KV_HEADS, HEAD_DIM, INNER = 6, 2, 10, 44
MEDUSA_HEADS, BLOCK = 4, 5
FULL, SLIDING = "full_attention", "sliding_attention"
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def decoder(width, vocab, **changes):
    """The large epsilon makes a loader that assumes the target's give other logits."""
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": INNER,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "hidden_act": "silu",
        "rms_norm_eps": 0.01,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    } | changes


def speculator(kind, layer, **fields):
    """The speculators library nests the decoder's config in its own."""
    return {
        "architectures": ["Eagle3Speculator" if kind == "eagle3" else "DFlashDraftModel"],
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"architectures": ["LlamaForCausalLM"], "name_or_path": "tiny/target"},
        },
        "target_hidden_size": None,
        "transformer_layer_config": layer,
    } | fields


def layer_shapes(config, prefix, inputs=None):
    """`inputs` is the width that attention reads, where that is not the layer's."""
    width = config["hidden_size"]
    dim, inputs = config.get("head_dim", width // HEADS), inputs or width
    found = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for part, heads in ("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS):
        found[f"self_attn.{part}_proj.weight"] = (heads * dim, inputs)
        if config.get("attention_bias") or config.get("qkv_bias"):
            found[f"self_attn.{part}_proj.bias"] = (heads * dim,)
    found["self_attn.o_proj.weight"] = (width, HEADS * dim)
    if config.get("attention_bias"):
        found["self_attn.o_proj.bias"] = (width,)
    if config["model_type"] == "qwen3":
        found |= {f"self_attn.{part}_norm.weight": (dim,) for part in "qk"}
    found |= {f"mlp.{part}_proj.weight": (INNER, width) for part in ("gate", "up")}
    found["mlp.down_proj.weight"] = (width, INNER)
    return {f"{prefix}.{name}": shape for name, shape in found.items()}


def some_tokens(vocab, seed):
    """Two thirds of the vocabulary, in order."""
    return np.sort(np.random.RandomState(seed).permutation(vocab)[: reduced(vocab)])


def reduced(vocab):
    return 2 * vocab // 3


def token_tables(vocab, seed):
    kept = some_tokens(vocab, seed).astype(np.int64)
    return {"d2t": kept - np.arange(len(kept)), "t2d": np.isin(np.arange(vocab), kept)}


def save(folder, config, shapes, seed, dtype, tables=None, stem="model", gain=1.5):
    rng, tensors = np.random.RandomState(seed), dict(tables or {})
    for name, shape in shapes.items():
        values = rng.standard_normal(shape)
        if len(shape) == 2:
            values = gain * values / np.sqrt(shape[1])
        else:
            values = name.endswith("weight") + 0.3 * values
        tensors[name] = values.astype(dtype)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / f"{stem}.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_eagle(folder, width, vocab, layers, seed=0, **changes):
    """Stores an embedding of its own, to tell it from the target's. Real ones store a copy."""
    config = decoder(width, vocab, architectures=["LlamaForCausalLM"], **changes)
    shapes = {"embed_tokens.weight": (vocab, width), "fc.weight": (width, 2 * width)}
    if config.get("bias", True):
        shapes["fc.bias"] = (width,)
    shapes |= layer_shapes(config, "layers.0")
    del shapes["layers.0.input_layernorm.weight"]
    return save(folder, config, shapes, seed, np.float16, gain=1.0)  # no norm bounds its states


def eagle3_shapes(config, first):
    config = flat(config)
    width = config["hidden_size"]
    taps = len(config.get("eagle_aux_hidden_state_layer_ids") or range(3))
    shapes = layer_shapes(config, first, 2 * width) | {
        f"{first}.hidden_norm.weight": (width,),
        "fc.weight": (width, taps * width),
        "norm.weight": (width,),
        "lm_head.weight": (config["draft_vocab_size"], width),
    }
    for i in range(1, config["num_hidden_layers"]):
        shapes |= layer_shapes(config, f"layers.{i}")
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (taps * width,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{i}.weight": (width,) for i in range(taps)}
    return shapes


def write_eagle3(folder, width, vocab, layers, seed=0, whole_vocab=False):
    """The authors' config names no rotary base, so the drafter's is 10,000."""
    size = vocab if whole_vocab else reduced(vocab)
    config = decoder(width, vocab, architectures=["LlamaForCausalLM"], draft_vocab_size=size)
    tables = None if whole_vocab else token_tables(vocab, seed)
    return save(folder, config, eagle3_shapes(config, "midlayer"), seed, np.float16, tables)


def write_eagle3_specforge(folder, width, vocab, layers, seed=0):
    config = decoder(
        width,
        vocab,
        architectures=["LlamaForCausalLMEagle3"],
        draft_vocab_size=reduced(vocab),
        head_dim=HEAD_DIM,
        rope_theta=500.0,
        rope_scaling=LLAMA3_SCALING,
        eagle_config={
            "eagle_aux_hidden_state_layer_ids": [2, layers - 4, layers - 2],
            "use_aux_hidden_state": True,
        },
    )
    shapes = eagle3_shapes(config, "midlayer")
    return save(folder, config, shapes, seed, bfloat16, token_tables(vocab, seed))


def write_eagle3_speculators(folder, width, vocab, layers, seed=0, layer=None, **changes):
    """Stores an embedding of its own, like `write_eagle`."""
    layer = decoder(width, vocab, head_dim=HEAD_DIM, rope_theta=500.0, **layer or {})
    fields = {"draft_vocab_size": reduced(vocab), "norm_before_residual": True} | changes
    config = speculator("eagle3", layer, **fields)
    shapes = eagle3_shapes(config, "layers.0") | {"embed_tokens.weight": (vocab, width)}
    return save(folder, config, shapes, seed, bfloat16, token_tables(vocab, seed))


def write_medusa(folder, width, vocab, layers, seed=0, depth=1, shared_head=False):
    config = {
        "base_model_name_or_path": "tiny/target",
        "medusa_num_heads": MEDUSA_HEADS,
        "medusa_num_layers": depth,
    } | ({"version": "2"} if shared_head else {})
    shapes = {}
    for k in range(MEDUSA_HEADS):
        for j in range(depth):
            shapes |= {f"{k}.{j}.linear.weight": (width, width), f"{k}.{j}.linear.bias": (width,)}
        if not shared_head:
            shapes[f"{k}.{depth}.weight"] = (vocab, width)
    return save(folder, config, shapes, seed, np.float16, stem="medusa_lm_head")


def write_medusa_vllm(folder, width, vocab, layers, seed=0, truncated=False):
    """The truncated kind also has biases, and one head for all."""
    size = reduced(vocab) if truncated else vocab
    config = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": width,
        "vocab_size": vocab,
        "truncated_vocab_size": size,
        "num_heads": MEDUSA_HEADS,
        "num_hidden_layers": 1,
    }
    heads, tables = range(MEDUSA_HEADS), None
    shapes = {f"blocks.{k}.layers.0.weight": (width, width) for k in heads}
    shapes |= {f"lm_heads.{k}.weight": (size, width) for k in ([0] if truncated else heads)}
    if truncated:
        config |= {"medusa_fc_bias": True, "original_lm_head": True}
        shapes |= {f"blocks.{k}.layers.0.bias": (width,) for k in heads}
        tables = {"token_map": some_tokens(vocab, seed)[::-1].astype(np.int64)}
    return save(folder, config, shapes, seed, np.float32, tables)


def dflash_parts(width, vocab, taps, **changes):
    fields = {"model_type": "qwen3", "num_hidden_layers": 2, "head_dim": HEAD_DIM}
    fields |= {"rope_theta": 500.0, "attention_bias": False, "layer_types": [FULL, FULL]}
    config = decoder(width, vocab, **fields | changes)
    shapes = {"fc.weight": (width, taps * width)}
    shapes |= {"hidden_norm.weight": (width,), "norm.weight": (width,)}
    return config, shapes | layer_shapes(config, "layers.0") | layer_shapes(config, "layers.1")


def write_dflash(folder, width, vocab, layers, seed=0, ids=(0, 2, 5), own=None, **changes):
    """`own` adds to the config's `dflash_config`."""
    config, shapes = dflash_parts(width, vocab, len(ids) if ids else 2, **changes)
    own = {"mask_token_id": vocab - 2} | ({"target_layer_ids": ids} if ids else {}) | (own or {})
    config |= {"architectures": ["DFlashDraftModel"], "num_target_layers": layers}
    config |= {"dflash_config": own} | ({} if "block_size" in own else {"block_size": BLOCK})
    return save(folder, config, shapes, seed, bfloat16)


def write_dflash_speculators(folder, width, vocab, layers, seed=0):
    """Its layers norm their queries and keys although the config calls them Llama's."""
    layer, shapes = dflash_parts(width, vocab, 3)
    config = speculator(
        "dflash",
        layer | {"model_type": "llama"},
        aux_hidden_state_layer_ids=[1, 3, layers - 1],
        block_size=BLOCK,
        draft_vocab_size=reduced(vocab),
        mask_token_id=vocab - 2,
    )
    shapes["lm_head.weight"] = (reduced(vocab), width)
    return save(folder, config, shapes, seed, bfloat16, token_tables(vocab, seed))


def flat(config):
    return config | config.get("transformer_layer_config", {}) | config.get("dflash_config", {})


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def spread(logits, ids, vocab):
    full = np.full(vocab, -np.inf)
    full[ids] = logits
    return full


class Checkpoint:
    """A folder's config and tensors, and the pieces of a decoder layer over them."""

    def __init__(self, folder):
        (file,) = Path(folder).glob("*.safetensors")
        self.config = flat(json.loads((Path(folder) / "config.json").read_text()))
        self.tensors = {
            name: x if x.dtype.kind in "bi" else x.astype(np.float64)
            for name, x in load_file(file).items()
        }

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def norm(self, name, x):
        size = np.sqrt((x**2).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / size * self.tensors[f"{name}.weight"]

    def embed(self, embedding, tokens):
        return self.tensors.get("embed_tokens.weight", np.float64(embedding))[list(tokens)]

    def unembed(self, head, x):
        logits = self.tensors.get("lm_head.weight", np.float64(head)) @ x
        if len(logits) == len(head):
            return logits
        return spread(logits, np.arange(len(logits)) + self.tensors["d2t"], len(head))

    def rotate(self, x, positions):
        """Each entry of the first half and its partner in the second are one complex number."""
        half = x.shape[-1] // 2
        speed = self.config.get("rope_theta", 10_000.0) ** (-np.arange(half) / half)
        if scaling := self.config.get("rope_scaling"):
            assert scaling["rope_type"] == "llama3"
            turns = scaling["original_max_position_embeddings"] * speed / (2 * np.pi)
            ends = scaling["low_freq_factor"], scaling["high_freq_factor"]
            speed = speed * np.interp(turns, ends, (1 / scaling["factor"], 1))
        z = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * positions[:, None, None] * speed)
        return np.concatenate([z.real, z.imag], -1)

    def attend(self, layer, x, context=None, causal=True, window=None):
        """Rows of `context` come before those of `x`, and ask no queries."""
        name, heads = f"{layer}.self_attn", self.config["num_attention_heads"]
        seen = x if context is None else np.concatenate([context, x])
        q = self.linear(f"{name}.q_proj", x).reshape(len(x), heads, -1)
        dim = q.shape[-1]
        k, v = (self.linear(f"{name}.{p}_proj", seen).reshape(len(seen), -1, dim) for p in "kv")
        if f"{name}.q_norm.weight" in self.tensors:
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        at = np.arange(len(seen))
        q, k = self.rotate(q, at[-len(x) :]), self.rotate(k, at)
        k, v = (np.repeat(y, heads // y.shape[1], axis=1) for y in (k, v))
        back = at[-len(x) :, None] - at
        hidden = (causal & (back < 0)) | (abs(back) >= (window or np.inf))
        scores = np.where(hidden, -np.inf, np.einsum("qhd,khd->hqk", q, k) / np.sqrt(dim))
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
        return self.linear(f"{name}.o_proj", mixed.reshape(len(x), -1))

    def add_mlp(self, layer, x):
        y = self.norm(f"{layer}.post_attention_layernorm", x)
        y = silu(self.linear(f"{layer}.mlp.gate_proj", y)) * self.linear(f"{layer}.mlp.up_proj", y)
        return x + self.linear(f"{layer}.mlp.down_proj", y)

    def layer(self, layer, x, **attention):
        y = self.norm(f"{layer}.input_layernorm", x)
        return self.add_mlp(layer, x + self.attend(layer, y, **attention))


def eagle_logits(folder, embedding, head, states, tokens, drafts):
    model = Checkpoint(folder)
    embedded, features = model.embed(embedding, [*tokens[1:], *drafts]), np.float64(states[-1])
    for _ in range(len(drafts) + 1):
        x = model.linear("fc", np.hstack([embedded[: len(features)], features]))
        x = model.add_mlp("layers.0", x + model.attend("layers.0", x))
        features = np.vstack([features, x[-1]])
    return model.unembed(head, features[-1])


def eagle3_taps(config, layers):
    """Ids in `eagle_config` are SpecForge's, which name layers by their output."""
    if ids := config.get("eagle_aux_hidden_state_layer_ids"):
        return ids
    if ids := config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids"):
        return [i + 1 for i in ids]
    return [2, layers // 2, layers - 3]


def eagle3_logits(folder, embedding, head, states, tokens, drafts):
    model = Checkpoint(folder)
    config = model.config
    first = "midlayer" if "midlayer.hidden_norm.weight" in model.tensors else "layers.0"
    taps = [np.float64(states[i]) for i in eagle3_taps(config, len(states) - 1)]
    if config.get("fc_norm"):
        taps = [model.norm(f"fc_norm.{i}", tap) for i, tap in enumerate(taps)]
    taps = np.hstack(taps)
    if config.get("norm_before_fc"):
        taps = model.norm("input_norm", taps)
    features = model.linear("fc", taps)
    embedded = model.embed(embedding, [*tokens[1:], *drafts])
    embedded = model.norm(f"{first}.input_layernorm", embedded)
    for _ in range(len(drafts) + 1):
        normed = model.norm(f"{first}.hidden_norm", features)
        x = normed if config.get("norm_before_residual") else features
        x = model.add_mlp(first, x + model.attend(first, np.hstack([embedded[: len(x)], normed])))
        for i in range(1, config["num_hidden_layers"]):
            x = model.layer(f"layers.{i}", x)
        output = model.norm("norm", x[-1])
        features = np.vstack([features, output if config.get("norm_output") else x[-1]])
    return model.unembed(head, output)


def medusa_logits(folder, embedding, head, states, tokens, drafts):
    model, k, x = Checkpoint(folder), len(drafts), np.float64(states[-1][-1])
    depth = model.config["medusa_num_layers"]
    for j in range(depth):
        x = x + silu(model.linear(f"{k}.{j}.linear", x))
    return model.tensors.get(f"{k}.{depth}.weight", np.float64(head)) @ x


def medusa_vllm_logits(folder, embedding, head, states, tokens, drafts):
    model, k, x = Checkpoint(folder), len(drafts), np.float64(states[-1][-1])
    for j in range(model.config["num_hidden_layers"]):
        x = x + silu(model.linear(f"blocks.{k}.layers.{j}", x))
    logits = model.linear(f"lm_heads.{0 if model.config.get('original_lm_head') else k}", x)
    return spread(logits, model.tensors.get("token_map", np.arange(len(head))), len(head))


def dflash_taps(config):
    if ids := config.get("aux_hidden_state_layer_ids"):
        return ids
    layers, count = config["num_target_layers"], config["num_hidden_layers"]
    spaced = np.linspace(1, layers - 3, count).round() if count > 1 else [layers // 2]
    return [int(i) + 1 for i in config.get("target_layer_ids", spaced)]


def dflash_logits(folder, embedding, head, states, tokens, drafts, block=None):
    """A block's rows see each other, so a `block` other than the config's gives other logits."""
    model = Checkpoint(folder)
    config = model.config
    taps = np.hstack([np.float64(states[i]) for i in dflash_taps(config)])
    context = model.norm("hidden_norm", model.linear("fc", taps))
    masks = [config["mask_token_id"]] * ((block or config["block_size"]) - 1)
    x = model.embed(embedding, [tokens[-1], *masks]) * config.get("input_embedding_scale", 1)
    for i, kind in enumerate(config["layer_types"]):
        window = config["sliding_window"] if kind == SLIDING else None
        causal = config.get("is_causal", kind == SLIDING)
        x = model.layer(f"layers.{i}", x, context=context, causal=causal, window=window)
    logits = model.unembed(head, model.norm("norm", x[len(drafts) + 1]))
    logits = logits * config.get("output_multiplier", 1)
    cap = config.get("final_logit_softcapping")
    return cap * np.tanh(logits / cap) if cap else logits


class Layout(NamedTuple):
    method: str
    write: Callable
    logits: Callable


def layout(method, write, logits, **options):
    return Layout(method, partial(write, **options), logits)


eagle = partial(layout, "eagle", logits=eagle_logits)
eagle3 = partial(layout, "eagle3", logits=eagle3_logits)
medusa = partial(layout, "medusa", logits=medusa_logits)
dflash = partial(layout, "dflash", logits=dflash_logits)

# Every layout can draft four tokens, and Medusa's and DFlash's no more than that.
LAYOUTS = {
    "eagle": eagle(write_eagle),
    "eagle-qwen2": eagle(
        write_eagle, model_type="qwen2", bias=False, qkv_bias=True, rope_theta=500.0
    ),
    "eagle3": eagle3(write_eagle3),
    "eagle3-whole-vocab": eagle3(write_eagle3, whole_vocab=True),
    "eagle3-specforge": eagle3(write_eagle3_specforge),
    "eagle3-speculators": eagle3(write_eagle3_speculators),
    "eagle3-speculators-norm-before-fc": eagle3(
        write_eagle3_speculators,
        layer={"attention_bias": True},
        norm_before_fc=True,
        eagle_aux_hidden_state_layer_ids=[1, 3, 6],
    ),
    "eagle3.1-speculators": eagle3(
        write_eagle3_speculators, norm_before_residual=False, fc_norm=True, norm_output=True
    ),
    "eagle3-speculators-deep": eagle3(
        write_eagle3_speculators,
        layer={"model_type": "qwen3", "num_hidden_layers": 2},
        eagle_aux_hidden_state_layer_ids=[1, 2, 4, 6],
    ),
    "medusa": medusa(write_medusa),
    "medusa-deep": medusa(write_medusa, depth=2),
    "medusa-shared-head": medusa(write_medusa, shared_head=True),
    "medusa-vllm": medusa(write_medusa_vllm, logits=medusa_vllm_logits),
    "medusa-vllm-truncated": medusa(write_medusa_vllm, logits=medusa_vllm_logits, truncated=True),
    "dflash": dflash(write_dflash),
    "dflash-default-layers": dflash(write_dflash, ids=None, attention_bias=True),
    "dflash-sliding": dflash(
        write_dflash, layer_types=[SLIDING, FULL], use_sliding_window=True, sliding_window=6
    ),
    "dflash-scaled": dflash(
        write_dflash,
        own={
            "block_size": BLOCK,
            "input_embedding_scale": 3.0,
            "output_multiplier": 0.5,
            "final_logit_softcapping": 2.0,
        },
    ),
    "dflash-speculators": dflash(write_dflash_speculators),
}
