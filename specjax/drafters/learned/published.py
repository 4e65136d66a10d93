"""This module reads the checkpoints in which others publish EAGLE, Medusa and DFlash drafters.

It translates their configs and tensor names into specjax's. An option that would change what the
drafter computes, and that is not implemented, raises a `CheckpointError` that names it.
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
# Options that change what a drafter computes, each with the one value that specjax implements.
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
class StoredDrafter:
    """A `StoredDrafter` is a drafter's checkpoint, translated into specjax's config and names.

    Attributes:
        kind: A key of `KINDS`.
        fields: The config for a `Spec`.
        tensors: The weights, under specjax's names.
        token_ids: If the head covers only part of the vocabulary, the target's id of each output.
        spare: The prefixes of the names of tensors that may be left unread.
    """

    kind: str
    fields: Mapping[str, Any]
    tensors: Tensors
    token_ids: Int[np.ndarray, " kept"] | None = None
    spare: tuple[str, ...] = ()


Reader = Callable[[Config, Files], StoredDrafter]


def reader_for(config: Mapping[str, Any], files: Files) -> Reader | None:
    """Returns the function that reads this published drafter, or None if it is not a drafter."""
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


def _eagle(c: Config, files: Files) -> StoredDrafter:
    """Reads a checkpoint of the first EAGLE."""
    tensors = Tensors(files)
    flags = {"bias": c.flag("bias", True), "qkv_bias": c.flag("qkv_bias", False)}
    return StoredDrafter("eagle", _layer_fields(c, tensors) | flags | {"depth": 1}, tensors)


def _eagle3(c: Config, files: Files) -> StoredDrafter:
    """Reads an EAGLE-3 from its authors, from SpecForge or from the speculators library."""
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
    fields = _layer_fields(c, tensors) | {name: c.flag(name, False) for name in options}
    fields |= {"reads": reads, "fused": len(reads) or 3, "depth": 4}
    return _with_head("eagle3", fields, tensors)


def _dflash(c: Config, files: Files) -> StoredDrafter:
    """Reads a DFlash from its authors or from the speculators library."""
    tensors, own = Tensors(files), c.table("dflash_config")
    neutral = {
        "input_embedding_scale": 1,
        "output_multiplier": 1,
        "is_causal": False,
        "sample_from_anchor": False,
    }
    for key in sorted(own.keys() - {"block_size", "mask_token_id", "target_layer_ids", *neutral}):
        Config(own).refuse(key)
    if files.has("mask_embedding.pt"):
        raise CheckpointError("mask_embedding.pt is a pickle, and only safetensors are read")
    c = Config({**c.fields, **c.table("transformer_layer_config"), **own})
    for key, value in neutral.items():
        c.choice(key, value, [value])

    fields = _layer_fields(c, tensors) | {"depth": c.size("block_size", 16) - 1}
    if not (reads := _indices(c, "aux_hidden_state_layer_ids")):
        # The authors name a layer by its output, which is the next layer's input.
        count, deep = c.size("num_hidden_layers"), c.size("num_target_layers")
        spaced = np.linspace(1, deep - 3, count).round() if count > 1 else [deep // 2]
        reads = [int(layer) + 1 for layer in _indices(c, "target_layer_ids") or spaced]
        reads, fields["target_layers"] = [-1 if i == deep else i for i in reads], deep
    if (mask := c.index("mask_token_id")) >= c.size("vocab_size"):
        raise CheckpointError(f"mask_token_id = {mask} is outside the vocabulary")
    return _with_head("dflash", fields | {"reads": reads, "mask_token_id": mask}, tensors)


def _medusa(c: Config, files: Files) -> StoredDrafter:
    """Reads a Medusa from its authors or from vLLM.

    The heads are counted among the tensors, since a config may state too few.
    """
    renames = {
        r"^(\d+)\.(\d+)\.linear": r"blocks.\1.\2",
        r"^(\d+)\.\d+\.": r"lm_heads.\1.",
        r"^(blocks\.\d+)\.layers": r"\1",
    }
    if shares_head := c.flag("original_lm_head", False):
        renames[r"^lm_heads\.0\."] = "lm_head."
    is_vllm = c.fields.get("model_type") == "medusa"
    single = "model" if is_vllm or files.has("model.safetensors") else "medusa_lm_head"
    tensors = Tensors(files, ["medusa_heads."], single=f"{single}.safetensors", renames=renames)
    c.choice("logit_scale", 1, [1])

    def count(pattern: str) -> int:
        return next(i for i in itertools.count() if pattern.format(i) not in tensors)

    width, depth = _matrix_shape(tensors, "blocks.0.0.weight")[1], count("blocks.{}.0.weight")
    fields = {
        "hidden_size": width,
        "num_hidden_layers": depth,
        "depth": depth,
        "layers": count("blocks.0.{}.weight"),
        "bias": "blocks.0.0.bias" in tensors,
        # Medusa has no MLP and no attention, but a Llama config needs these three.
        "intermediate_size": 1,
        "num_attention_heads": 1,
        "head_dim": 2,
    }
    head = "lm_head.weight" if shares_head else "lm_heads.0.weight"
    if head in tensors:
        size = _matrix_shape(tensors, head)[0]
        fields |= {
            "head_size": size,
            "head_per_depth": not shares_head,
            "vocab_size": c.size("vocab_size", size),
        }
    is_reduced = fields.get("head_size") != fields.get("vocab_size")
    ids = tensors.integers("token_map") if is_reduced else None
    copies = ["lm_heads."] if shares_head else []
    return StoredDrafter("medusa", fields, tensors, ids, ("token_map", *copies))


def _layer_fields(c: Config, tensors: Tensors) -> dict[str, Any]:
    """Returns the config of a drafter's decoder layers, after refusing unsupported options."""
    _refuse_other_wiring(c, tensors)
    return {name: c.fields[name] for name in _LAYER_FIELDS.split() if name in c.fields} | {
        "vocab_size": c.size("vocab_size"),
        "head_norms": "layers.0.self_attn.q_norm.weight" in tensors,
        "own_embedding": "embed_tokens.weight" in tensors,
    }


def _refuse_other_wiring(c: Config, tensors: Tensors) -> None:
    """Raises CheckpointError for an option under which the layers would not be Llama's."""
    layers = c.size("num_hidden_layers")
    c.choice("layer_types", full := ["full_attention"] * layers, [full])
    c.refuse(*_UNIMPLEMENTED.split())
    for key, value in _NEUTRAL.items():
        c.choice(key, value, [value])
    if c.fields.get("use_sliding_window") is None and c.fields.get("layer_types") is None:
        context = c.size("max_position_embeddings", 2**31 - 1)
        if c.size("sliding_window", context) < context:  # Mistral has no flag to turn it on
            c.refuse("sliding_window")
    if "layers.0.self_attn.q_norm.weight" not in tensors:  # the norm would have no weights
        c.choice("use_qk_norm", False, [False])
    if isinstance(rotary := c.fields.get("no_rope_layers"), list) and not all(rotary[:layers]):
        c.refuse("no_rope_layers")
    if (kind := str(c.fields.get("model_type"))).startswith("gemma"):  # it adds 1 to norm weights
        raise CheckpointError(
            f"config.json has model_type = {kind!r}, whose layers are not Llama's"
        )


def _with_head(kind: str, fields: dict[str, Any], tensors: Tensors) -> StoredDrafter:
    """Returns the stored drafter, with the size and the token ids of its head if it has one.

    For a reduced head, the tensor `d2t` holds the offset from each output's index to the target's
    id. `t2d` and the `verifier_` tensors are needed only for training.
    """
    ids = None
    if "lm_head.weight" in tensors:
        fields["head_size"] = size = _matrix_shape(tensors, "lm_head.weight")[0]
        if size != fields["vocab_size"]:
            ids = (offsets := tensors.integers("d2t")) + np.arange(len(offsets))
    return StoredDrafter(kind, fields, tensors, ids, ("d2t", "t2d", "verifier_"))


def _matrix_shape(tensors: Tensors, name: str) -> tuple[int, ...]:
    """Returns the shape of a tensor, or raises CheckpointError if it is not a matrix."""
    if len(shape := tensors.describe(name)[0]) != 2:
        raise CheckpointError(f"tensor {name} has shape {shape}, and must be a matrix")
    return shape


def _indices(c: Config, key: str) -> list[int]:
    """Returns the list of layers that the config has under `key`, or an empty list."""
    found = c.fields.get(key) or []
    if not isinstance(found, list):
        raise CheckpointError(f"config.json has {key} = {found!r:.60}, which is no list of layers")
    return [Config({key: layer}).index(key) for layer in found]
