"""The folder of a training run: its settings, its checkpoints, and in the end the weights."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.errors import SaveError
from specjax.saving import blaming, manager_for
from specjax_models.export import write_whole
from specjax_models.identity import array_digest
from specjax_models.versions import named_leaves

FORMAT_VERSION = 1
RECORD, SAMPLES, CHECKPOINTS = "training.json", "samples", "checkpoints"

_PREFIX = "specjax-training"


def claim(path: str | os.PathLike[str]) -> Path:
    """The folder must be new, empty or a run's, so that nothing of a user's is overwritten."""
    folder = Path(path).expanduser().resolve()
    if folder.is_file():
        raise ValueError(f"{folder} is a file, and a run needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / RECORD).exists():
        names = {f.name for f in folder.iterdir()} - {RECORD}  # another host may just have begun
        if found := sorted(name for name in names if not name.startswith(".")):
            raise ValueError(f"{folder} holds {found[0]!r} and no training run; give a new folder")
        _write(folder, {})
    _read(folder)
    return folder


def require_same(folder: Path, settings: Mapping[str, Any]) -> None:
    """Refuses settings that differ from those of the folder's checkpoints or of its result."""
    if not (has_result(folder) or _has_checkpoint(folder)):
        return
    saved = _read(folder).get("settings") or {}
    for name, value in json.loads(json.dumps(settings)).items():
        if (before := saved.get(name)) != value:
            how = f"its {name} is {before!r:.60}, not {value!r:.60}"
            how = f"it has another {name.removesuffix('_digest')}" if "digest" in name else how
            raise ValueError(
                f"{folder} holds a run with other settings: {how}. Resume it as it began, or give "
                "a new folder"
            )


def record(folder: Path, settings: Mapping[str, Any], scores: Any = None) -> None:
    """`scores` are those of a run that has finished."""
    _write(folder, {"settings": settings, "scores": scores})


def final_scores(folder: Path) -> Any:
    return _read(folder).get("scores") if has_result(folder) else None


def has_result(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "model.safetensors").exists()


def save(folder: Path, step: int, state: Any, history: Any) -> None:
    """An interrupted save leaves the one before it whole."""
    import orbax.checkpoint as ocp

    arrays = {name: np.asarray(leaf) for name, leaf in named_leaves(state).items()}
    header = {"history": history, "digests": {k: array_digest(x) for k, x in arrays.items()}}
    items = {"header": ocp.args.JsonSave(header), "arrays": ocp.args.PyTreeSave(arrays)}
    (folder / CHECKPOINTS).mkdir(exist_ok=True)
    with manager_for(folder / CHECKPOINTS, _PREFIX) as manager:
        manager.save(step, args=ocp.args.Composite(**items), force=True)


def restore(folder: Path, like: Any) -> tuple[Any, Any] | None:
    """The newest state and its history, if there is one."""
    import orbax.checkpoint as ocp

    if not _has_checkpoint(folder):  # an empty folder may be a quicker host's, about to save
        return None
    remedy = f"; delete {CHECKPOINTS}/ to start again"
    with blaming(folder, remedy), manager_for(folder / CHECKPOINTS, _PREFIX) as manager:
        if (step := manager.latest_step()) is None:
            return None
        items = {"header": ocp.args.JsonRestore(), "arrays": ocp.args.PyTreeRestore()}
        found = manager.restore(step, args=ocp.args.Composite(**items))
        arrays, header = found["arrays"], found["header"]
        for name, digest in header["digests"].items():
            if array_digest(arrays[name]) != digest:
                raise ValueError(f"{name} does not match its digest")
        leaves = [arrays[name] for name in named_leaves(like)]
        return jax.tree.unflatten(jax.tree.structure(like), leaves), header["history"]


def _has_checkpoint(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob(f"{_PREFIX}_*"))


def _read(folder: Path) -> dict[str, Any]:
    with blaming(folder):
        record = json.loads((folder / RECORD).read_bytes())
        version = record["format_version"]
    if version != FORMAT_VERSION:
        raise SaveError(
            f"the run in {folder} has format version {version!r:.20}, and this specjax reads "
            f"version {FORMAT_VERSION}"
        )
    return record


def _write(folder: Path, record: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2)
    write_whole(folder / RECORD, f"{text}\n".encode())
