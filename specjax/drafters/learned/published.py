"""The layouts in which others publish drafters, translated into specjax's config and names.

Whatever would change the wiring and is not implemented is refused by name.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from specjax_models.checkpoints.tensor_reader import Tensors
from specjax_models.families.base import Config
from specjax_models.files import CheckpointError, Files

_LAYER_FIELDS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim hidden_act rms_norm_eps attention_bias mlp_bias rope_theta "
    "rope_scaling rope_parameters partial_rotary_factor original_max_position_embeddings"
)
_TRAINING_ONLY = ("t2d", "verifier_")
# Options of other code that change a drafter's wiring, each with the one value that is implemented.
_NEUTRAL = {
    **dict.fromkeys(["is_neox_style", "rope_is_neox_style", "use_last_layernorm"], True),
    **dict.fromkeys(["use_sliding_window", "rope_interleaved", "rope_interleave"], False),
    **dict.fromkeys(["use_mtp_layernorm", "parallel_drafting"], False),
    **dict.fromkeys(["logit_scale", "logits_scaling", "parallel_draft_step"], 1),
    **dict.fromkeys(["embedding_multiplier", "residual_multiplier"], 1),
}
_UNIMPLEMENTED = (
    "quantization_config per_layer_config attention_chunk_size attention_multiplier clip_qkv "
    "attn_logit_softcapping final_logit_softcapping query_pre_attn_scalar"
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """`fields` are for a `Spec`. `spare` holds the beginnings of tensors' names that go unread."""

    kind: str
    fields: Mapping[str, Any]
    tensors: Tensors
    token_ids: Int[np.ndarray, " kept"] | None = None
    spare: tuple[str, ...] = ()


def reader_for(config: Mapping[str, Any], files: Files) -> Callable[[Config, Files], Layout] | None:
    """None if this is no drafter."""
    named = f"{config.get('speculators_model_type')} {config.get('architectures')}".lower()
    if "speculators_model_type" in config:
        Config(config).choice("speculators_model_type", None, ["eagle3", "dflash"])
    if "medusa_num_heads" in config or config.get("model_type") == "medusa":
        return _medusa
    if "dflash" in named or "dflash_config" in config:
        return _dflash
    if "eagle3" in named or "draft_vocab_size" in config:
        return _eagle3
    # The first EAGLE has the config of a one-layer model, and no tokenizer.
    is_bare = config.get("num_hidden_layers") == 1 and not files.has("tokenizer.json")
    is_llama = config.get("model_type") in ("llama", "qwen2")
    return _eagle if is_bare and is_llama and "fc.weight" in Tensors(files) else None


def _eagle(c: Config, files: Files) -> Layout:
    tensors = Tensors(files)
    flags = {"bias": c.flag("bias", True), "qkv_bias": c.flag("qkv_bias", False)}
    return Layout("eagle", _layers(c, tensors) | flags | {"depth": 1}, tensors)


def _eagle3(c: Config, files: Files) -> Layout:
    renames = {r"^midlayer\.": "layers.0.", r"^layers\.0\.hidden_norm": "hidden_norm"}
    tensors, own = Tensors(files, renames=renames), Config(c.table("eagle_config"))
    c = Config({**own.fields, **c.fields, **c.table("transformer_layer_config")})
    c.choice("num_hidden_layers", 1, [1])
    c.choice("use_aux_hidden_state", True, [True])
    c.choice("target_hidden_size", c.size("hidden_size"), [c.size("hidden_size")])
    c.choice("use_input_layernorm_in_first_layer", True, [True])
    c.refuse("layer_ids", "spec_config")
    reads = _indices(c, key := "eagle_aux_hidden_state_layer_ids")
    if reads == own.fields.get(key):  # SpecForge names a layer by its output, the next one's input
        reads = [layer + 1 for layer in reads]
    options = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    fields = _layers(c, tensors) | {name: c.flag(name, False) for name in options}
    fields |= {"reads": reads, "fused": len(reads) or 3, "depth": 4}
    return _with_head("eagle3", fields, tensors)


def _dflash(c: Config, files: Files) -> Layout:
    tensors, own = Tensors(files), c.table("dflash_config")
    neutral = {"input_embedding_scale": 1, "output_multiplier": 1, "is_causal": False}
    neutral |= {"sample_from_anchor": False}
    for key in sorted(own.keys() - {"block_size", "mask_token_id", "target_layer_ids", *neutral}):
        Config(own).refuse(key)
    if files.has("mask_embedding.pt"):
        raise CheckpointError("mask_embedding.pt is a pickle, and only safetensors are read")
    c = Config({**c.fields, **c.table("transformer_layer_config"), **own})
    for key, value in neutral.items():
        c.choice(key, value, [value])

    fields = _layers(c, tensors) | {"depth": c.size("block_size", 16) - 1}
    if not (reads := _indices(c, "aux_hidden_state_layer_ids")):  # the authors count by outputs
        count, deep = c.size("num_hidden_layers"), c.size("num_target_layers")
        spaced = np.linspace(1, deep - 3, count).round() if count > 1 else [deep // 2]
        reads = [int(layer) + 1 for layer in _indices(c, "target_layer_ids") or spaced]
        reads, fields["target_layers"] = [-1 if i == deep else i for i in reads], deep
    if (mask := c.index("mask_token_id")) >= c.size("vocab_size"):
        raise CheckpointError(f"mask_token_id = {mask} is outside the vocabulary")
    return _with_head("dflash", fields | {"reads": reads, "mask_token_id": mask}, tensors)


def _medusa(c: Config, files: Files) -> Layout:
    """The authors' layout, or vLLM's. Heads are counted, since a config may understate them."""
    renames = {r"^(\d+)\.(\d+)\.linear": r"blocks.\1.\2", r"^(\d+)\.\d+\.": r"lm_heads.\1."}
    renames |= {r"^(blocks\.\d+)\.layers": r"\1"}
    if shares_head := c.flag("original_lm_head", False):
        renames[r"^lm_heads\.0\."] = "lm_head."
    is_vllm = c.fields.get("model_type") == "medusa"
    single = "model" if is_vllm or files.has("model.safetensors") else "medusa_lm_head"
    tensors = Tensors(files, ["medusa_heads."], single=f"{single}.safetensors", renames=renames)
    c.choice("logit_scale", 1, [1])

    def count(pattern: str) -> int:
        return next(i for i in itertools.count() if pattern.format(i) not in tensors)

    width, depth = _matrix(tensors, "blocks.0.0.weight")[1], count("blocks.{}.0.weight")
    fields = {"hidden_size": width, "num_hidden_layers": depth, "depth": depth}
    fields |= {"intermediate_size": 1, "num_attention_heads": 1, "head_dim": 2}  # it has neither
    fields |= {"layers": count("blocks.0.{}.weight"), "bias": "blocks.0.0.bias" in tensors}
    head = "lm_head.weight" if shares_head else "lm_heads.0.weight"
    if head in tensors:
        size = _matrix(tensors, head)[0]
        fields |= {"head_size": size, "head_per_depth": not shares_head}
        fields["vocab_size"] = c.size("vocab_size", size)
    is_reduced = fields.get("head_size") != fields.get("vocab_size")
    ids = tensors.integers("token_map") if is_reduced else None
    copies = ["lm_heads."] if shares_head else []
    return Layout("medusa", fields, tensors, ids, ("token_map", *copies))


def _layers(c: Config, tensors: Tensors) -> dict[str, Any]:
    _refuse_other_wiring(c, tensors)
    fields = {name: c.fields[name] for name in _LAYER_FIELDS.split() if name in c.fields}
    fields["vocab_size"] = c.size("vocab_size")
    fields["head_norms"] = "layers.0.self_attn.q_norm.weight" in tensors
    return fields | {"own_embedding": "embed_tokens.weight" in tensors}


def _refuse_other_wiring(c: Config, tensors: Tensors) -> None:
    """Raises for an option that would make the layers compute something else than Llama's."""
    layers = c.size("num_hidden_layers")
    c.choice("layer_types", full := ["full_attention"] * layers, [full])
    c.refuse(*_UNIMPLEMENTED.split())
    for key, value in _NEUTRAL.items():
        c.choice(key, value, [value])
    if c.fields.get("use_sliding_window") is None and c.fields.get("layer_types") is None:
        context = c.size("max_position_embeddings", 2**31 - 1)
        if c.size("sliding_window", context) < context:  # as in Mistral, where it has no switch
            c.refuse("sliding_window")
    if "layers.0.self_attn.q_norm.weight" not in tensors:  # a norm without weights
        c.choice("use_qk_norm", False, [False])
    if isinstance(rotary := c.fields.get("no_rope_layers"), list) and not all(rotary[:layers]):
        c.refuse("no_rope_layers")
    if (kind := str(c.fields.get("model_type"))).startswith("gemma"):  # its norms add 1
        raise CheckpointError(
            f"config.json has model_type = {kind!r}, whose layers are not Llama's"
        )


def _with_head(kind: str, fields: dict[str, Any], tensors: Tensors) -> Layout:
    """`d2t` holds the offset from each of the head's outputs to the target's id."""
    ids = None
    if "lm_head.weight" in tensors:
        fields["head_size"] = size = _matrix(tensors, "lm_head.weight")[0]
        if size != fields["vocab_size"]:
            ids = (offsets := tensors.integers("d2t")) + np.arange(len(offsets))
    return Layout(kind, fields, tensors, ids, ("d2t", *_TRAINING_ONLY))


def _matrix(tensors: Tensors, name: str) -> tuple[int, ...]:
    if len(shape := tensors.describe(name)[0]) != 2:
        raise CheckpointError(f"tensor {name} has shape {shape}, and must be a matrix")
    return shape


def _indices(c: Config, key: str) -> list[int]:
    found = c.fields.get(key) or []
    if not isinstance(found, list):
        raise CheckpointError(f"config.json has {key} = {found!r:.60}, which is no list of layers")
    return [Config({key: layer}).index(key) for layer in found]
