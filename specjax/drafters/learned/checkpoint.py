"""Learned drafters on disk: config.json and model.safetensors."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from specjax.drafters.learned import KINDS, published
from specjax.drafters.learned.base import MAX_LAYERS, Learned, checked_ids
from specjax.drafters.learned.published import Layout
from specjax.drafters.learned.spec import FAMILY, Spec
from specjax.support.validation import MAX_K
from specjax_models import CheckpointError
from specjax_models.checkpoints import saving
from specjax_models.checkpoints.loading import Options
from specjax_models.checkpoints.stored_weights import StoredWeights
from specjax_models.checkpoints.tensor_reader import Tensors
from specjax_models.contract.digests import array_digest, text_digest, tree_digest
from specjax_models.devices import backends
from specjax_models.devices.mesh import Placement
from specjax_models.families.base import Config
from specjax_models.files import Files

Reader = Callable[[Config, Files], Layout]


def require_kind(drafter: Learned) -> None:
    if KINDS.get(drafter.kind) is not type(drafter):
        raise ValueError(
            f"{type(drafter).__name__} could not be loaded again: give it a `kind` of its own, and "
            "enter it in specjax.drafters.KINDS"
        )


def save(folder: Path, drafter: Learned, notes: Mapping[str, Any]) -> None:
    tensors = dict(saving.stored_tensors(drafter, FAMILY))
    if drafter.token_ids is not None:
        tensors["token_ids"] = np.asarray(drafter.token_ids)
    config = {"model_type": saving.DRAFTER_TYPE, "kind": drafter.kind, **notes}
    saving.write_checkpoint(folder, config | {"drafter": json.loads(drafter.spec.text)}, tensors)


def reader_for(files: Files) -> Reader | None:
    """None if the checkpoint is no drafter."""
    config = files.json("config.json", required=True)
    return (
        _own
        if config.get("model_type") == saving.DRAFTER_TYPE
        else published.reader_for(config, files)
    )


def load(files: Files, read: Reader, how: Options) -> Learned:
    config = Config(files.json("config.json"))
    layout = read(config, files)
    spec = Spec.of(layout.fields, backends.choose(how.backend, Placement.on(how.mesh)))
    dtype, quantize = how.dtype, how.quantize
    for key, most in ("depth", MAX_K), ("num_hidden_layers", MAX_LAYERS):
        if spec.config.size(key) > most:
            raise CheckpointError(f"its {key} is {spec.config.size(key)}, and the most is {most}")
    ids = _token_ids(layout, spec.config)
    parts = (layout.tensors, FAMILY, spec.architecture, spec.backend, dtype, quantize is not None)
    weights = StoredWeights(*parts, on_read=lambda _: None)
    drafter = KINDS[layout.kind].assemble(spec, weights, ids)
    for name in sorted(set(layout.tensors) - weights.digests.keys()):
        if not name.startswith(layout.spare) and not name.endswith(".inv_freq"):
            raise CheckpointError(f"tensor {name} has no place in the {layout.kind} of specjax")
    revision = text_digest([weights.digests, ids is None or array_digest(ids), dtype, quantize])
    notes = {"revision": revision, "loaded": tree_digest(drafter)}
    return drafter.replace(spec=dataclasses.replace(spec, notes=notes))


def _own(c: Config, files: Files) -> Layout:
    saving.require_format(c.fields)
    kind, tensors = c.choice("kind", None, KINDS), Tensors(files)
    ids = tensors.integers("token_ids") if "token_ids" in tensors else None
    own = Config(c.table("drafter"))
    if not isinstance(reads := own.fields.get("reads", []), list) or {*map(type, reads)} - {int}:
        raise CheckpointError(f"config.json has reads = {reads!r:.60}, which is no list of layers")
    own.index("mask_token_id", 0)
    return Layout(kind, own.fields, tensors, ids, ("token_ids",))


def _token_ids(layout: Layout, c: Config) -> np.ndarray | None:
    if c.fields.get("head_size") is None:
        return None
    ids, size = layout.token_ids, c.size("head_size")
    if size != (c.size("vocab_size") if ids is None else len(ids)):
        raise CheckpointError(f"its map of tokens does not match the {size} outputs of its head")
    try:
        return None if ids is None else checked_ids(ids, c.size("vocab_size"))
    except ValueError as error:
        raise CheckpointError(f"its map of tokens is damaged: {error}") from error
