"""This module writes weights as a checkpoint. It is the inverse of `stored_weights`."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from specjax_models import storage
from specjax_models.checkpoints import expert_tensors
from specjax_models.checkpoints.trainable_weights import unpacked
from specjax_models.families import FAMILIES
from specjax_models.families.base import Family
from specjax_models.files import CheckpointError
from specjax_models.nn.expert_linear import ExpertLinear
from specjax_models.nn.layers import Norm, PlainArray, holds_weights
from specjax_models.transformer import Transformer

FORMAT_VERSION = 1
DRAFTER_TYPE = "specjax_drafter"  # the `model_type` of a learned drafter
VERSION_FIELD = "specjax_format_version"


def require_format(config: Mapping[str, Any]) -> None:
    """Raises `CheckpointError` if a config has a specjax format version that cannot be read.

    A checkpoint that specjax did not write has no version, and passes.
    """
    if (version := config.get(VERSION_FIELD, FORMAT_VERSION)) != FORMAT_VERSION:
        raise CheckpointError(
            f"it has format version {version!r:.20}, and this specjax reads version "
            f"{FORMAT_VERSION}"
        )


def save_model(folder: Path, model: Transformer, notes: Mapping[str, Any]) -> None:
    """Saves a model in float32 and in its family's layout, which transformers can read too.

    `notes` are added to config.json.
    """
    config = dict(model.card.config or {})
    family = FAMILIES[config["model_type"]]
    config.pop("torch_dtype", None)
    config |= {"dtype": "float32", "tie_word_embeddings": model.head is None}
    config |= {"eos_token_id": list(model.card.eos_ids) or None, **notes}
    heads = tuple(f"{name}." for name in family.modules["head"])
    is_multimodal = "text_config" in config and "language_model." in family.prefixes
    prefix = "model.language_model." if is_multimodal else family.prefixes[-1]
    tensors = {
        name if name.startswith(heads) else prefix + name: values
        for name, values in stored_tensors(model, family, model.architecture.norm_offset)
    }
    write_checkpoint(folder, config, tensors, model.card.tokenizer.files())


def stored_tensors(
    tree: Any, family: Family, norm_offset: float = 0.0
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the float32 values of each tensor that a checkpoint of `tree` holds.

    Every module in the tree is split into the family's tensors, layer by layer.
    `norm_offset`, which loading adds to the scale of each norm, is subtracted again.
    """
    nodes = jax.tree.leaves(unpacked(tree), is_leaf=holds_weights)
    for module in filter(holds_weights, nodes):
        names, is_norm = family.modules[module.role], isinstance(module, Norm)
        if isinstance(module, PlainArray):
            for layer, values in _by_layer(module.values, module.layers):
                yield names[0].format(layer), values
            continue
        stacks = {"weight": module.scale if is_norm else module.weight}
        stacks |= {} if module.bias is None else {"bias": module.bias}
        if isinstance(module, ExpertLinear):
            how = len(module.cut.parts), family.interleaved_experts
            for suffix, stack in zip(["", "_bias"], stacks.values(), strict=False):
                for layer, values in _by_layer(stack, module.layers):
                    yield names[0].format(layer) + suffix, expert_tensors.as_stored(values, *how)
            continue
        cuts: Any = [] if len(names) == 1 else np.cumsum(module.cut.parts)[-len(names) : -1]
        for kind, stack in stacks.items():
            for layer, values in _by_layer(stack, module.layers):
                values = values - norm_offset if is_norm and kind == "weight" else values
                for name, part in zip(names, np.split(values, cuts), strict=True):
                    part = part.T if family.transposed and "{}" in name else part
                    yield f"{name.format(layer)}.{kind}", np.ascontiguousarray(part)


def _by_layer(stack: Any, layers: Sequence[int] | None) -> Iterator[tuple[int, np.ndarray]]:
    """Returns the index and the values of each layer of a stack. By default it has them all."""
    values = itertools.chain.from_iterable(map(np.asarray, jax.tree.leaves(stack)))
    return zip(layers or range(len(stack)), map(np.asarray, values), strict=True)


def write_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    tensors: dict[str, np.ndarray],
    texts: Mapping[str, str] | None = None,
) -> None:
    """Writes model.safetensors, the text files in `texts` and config.json into a folder.

    Each file appears whole or not at all, and config.json comes last.
    """
    described = json.dumps({**config, VERSION_FIELD: FORMAT_VERSION}, indent=2) + "\n"
    texts = {**(texts or {}), "config.json": described}
    small = {name: text.encode() for name, text in texts.items()}
    weights = safetensors.numpy.save(tensors, {"format": "pt"})
    storage.write(folder, {"model.safetensors": weights, **small})
