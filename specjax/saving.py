"""A decoding state on disk: an Orbax checkpoint of its arrays, with a JSON header.

Each save is a new step, which Orbax writes under a temporary name and then renames. The step
before it is deleted only after that.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decoder import Decoder, checked_decoder
from specjax.errors import SaveError, ScheduleMismatch
from specjax.manifest import Manifest, decoder_fields
from specjax.origin import require_origin
from specjax.requests import Request
from specjax.settings import OPTIONAL
from specjax.start import lay_out, start
from specjax.state import State
from specjax_models.cache import with_copies, without_copies
from specjax_models.identity import array_digest
from specjax_models.placement import to_host
from specjax_models.spreading import sent

FORMAT_VERSION = 1

_PREFIX = "specjax-state"  # Orbax deletes old steps by it, so it must match nothing of a user's


def save(path: str | os.PathLike[str], decoder: Decoder, state: State) -> None:
    """Writes `state` and its manifests into a folder, in place of the state that it held.

    If the save is interrupted, the earlier state stays whole. Weights are not saved.
    """
    import orbax.checkpoint as ocp  # slow to import, and most programs never save

    require_origin(decoder, state)
    whole = without_copies(to_host(state))
    arrays = {name: leaf for name, leaf in _named(whole).items() if leaf.size}
    header = {
        "format_version": FORMAT_VERSION,
        "k": decoder.k,
        "manifests": [manifest.to_dict() for manifest in Manifest.of(decoder, state)],
        "digests": {name: array_digest(array) for name, array in arrays.items()},
    }
    folder = _folder(path)
    folder.mkdir(parents=True, exist_ok=True)
    with manager_for(folder, _PREFIX) as manager:
        items = ocp.args.Composite(
            header=ocp.args.JsonSave(header), arrays=ocp.args.PyTreeSave(arrays)
        )
        manager.save((manager.latest_step() or 0) + 1, args=items, force=True)


def resume(path: str | os.PathLike[str], decoder: Decoder) -> State:
    """The state that `save` wrote, ready for `step` or a `Journal`.

    Raises:
        ManifestMismatch: If the decoder's models or settings are not those it was saved under.
            The back end and the versions of software may differ.
        SaveError: If there is no saved state, or it is damaged or of a newer format.
    """
    import orbax.checkpoint as ocp

    folder, fields = _folder(path), decoder_fields(checked_decoder(decoder))
    if not any(folder.glob(f"{_PREFIX}_*")):
        raise SaveError(f"{folder} holds no saved state")

    def read(**item: Any) -> Any:
        with manager_for(folder, _PREFIX) as manager:
            if (step := manager.latest_step()) is None:
                raise SaveError(f"{folder} holds no saved state: its only save was interrupted")
            return manager.restore(step, args=ocp.args.Composite(**item))[min(item)]

    with blaming(folder):
        header = read(header=ocp.args.JsonRestore())
        if (version := header["format_version"]) != FORMAT_VERSION:
            raise SaveError(
                f"the state in {folder} has format version {version!r:.20}, and this specjax reads "
                f"version {FORMAT_VERSION}"
            )
        manifests, k = list(map(Manifest.from_dict, header["manifests"])), header["k"]
        first = manifests[0]

    first.require(dataclasses.replace(first, **fields))
    if k != decoder.k:
        raise ScheduleMismatch(
            f"the state was saved with {k} drafts a round, and this decoder has {decoder.k}"
        )

    with blaming(folder):
        arrays = read(arrays=ocp.args.PyTreeRestore())
        for name, digest in header["digests"].items():
            if array_digest(arrays[name]) != digest:
                raise ValueError(f"{name} does not match its digest")
        batch, capacity = arrays["tokens"].shape
        own_k = min(int(arrays["settings.k"][0]), decoder.extent.depth)
    first.require(dataclasses.replace(first, schedule=decoder.controller.schedule(own_k)))
    state = _assemble(decoder, arrays, batch, capacity)
    for saved, found in zip(manifests, Manifest.of(decoder, state), strict=True):
        saved.require(found)
    return state


def _assemble(decoder: Decoder, arrays: dict[str, Any], batch: int, capacity: int) -> State:
    """The decoder gives the tree and the types: a cache may be narrower on an accelerator."""
    optional = {name.removeprefix("settings."): array.shape[1:] for name, array in arrays.items()}
    used = {name: optional[name] for name in OPTIONAL if name in optional}
    rows = lay_out(decoder, [Request([0])] * batch, capacity, used)
    like = jax.eval_shape(lambda *arguments: without_copies(start(*arguments)), decoder, rows)
    wanted = _named(like)
    shapes = {name: leaf.shape for name, leaf in wanted.items() if leaf.size}
    saved = {name: array.shape for name, array in arrays.items()}
    if differing := sorted(shapes.items() ^ saved.items()):
        name = differing[0][0]
        raise SaveError(
            f"the saved {name} has shape {saved.get(name)}, and this decoder's has "
            f"{shapes.get(name)}: the code of a plug-in has changed"
        )
    leaves = [
        np.asarray(arrays[name], leaf.dtype) if leaf.size else np.zeros(leaf.shape, leaf.dtype)
        for name, leaf in wanted.items()
    ]
    state = with_copies(jax.tree.unflatten(jax.tree.structure(like), leaves))
    placement = decoder.backend.placement
    return jax.tree.map(_like, like, state) if placement.mesh is None else sent(state, placement)


def _like(leaf: jax.ShapeDtypeStruct, saved: np.ndarray) -> jax.Array:
    """On a mesh with Explicit axes, the sharding is part of the type."""
    array, spec = jnp.asarray(saved), getattr(leaf.sharding, "spec", ())
    return jax.device_put(array, spec) if any(spec) and _has_mesh() else array


def _has_mesh() -> bool:
    return not jax.sharding.get_abstract_mesh().empty


def _named(state: State) -> dict[str, Any]:
    """Leaves by their path, such as "cache.keys". Orbax cannot store those that are empty."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _folder(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def manager_for(folder: Path, prefix: str) -> Any:
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(
        step_prefix=prefix, max_to_keep=1, create=False, enable_async_checkpointing=False
    )
    return ocp.CheckpointManager(folder, options=options)


@contextlib.contextmanager
def blaming(folder: Path, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except (SaveError, PermissionError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise nothing narrower
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise SaveError(f"the state in {folder} is damaged ({cause}){remedy}") from error
