"""This module reads a checkpoint's tensors one at a time, from one safetensors file or shards."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from specjax_models.files import CheckpointError, Files

_INDEX = "model.safetensors.index.json"
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


class Tensors:
    """`Tensors` gives access to a checkpoint's tensors by name.

    It reads the file `single` if there is one, as transformers does, and otherwise the shards that
    model.safetensors.index.json lists. A tensor is known by its stored name with the `prefixes`
    removed and the `renames` (regular expressions and their replacements) applied.
    """

    def __init__(
        self,
        files: Files,
        prefixes: Sequence[str] = (),
        *,
        single: str = "model.safetensors",
        renames: Mapping[str, str] | None = None,
    ) -> None:
        def short(name: str) -> str:
            name = functools.reduce(str.removeprefix, prefixes, name)
            for pattern, replacement in (renames or {}).items():
                name = re.sub(pattern, replacement, name)
            return name

        shards = files.json(_INDEX).get("weight_map", {})
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise CheckpointError(f"the weight_map of {_INDEX} does not map tensors to files")
        if not shards or files.offers(single):
            with _open(files.weights(single)) as file:
                shards = dict.fromkeys(file.keys(), single)
        paths = {shard: files.weights(shard) for shard in sorted(set(shards.values()))}
        self._locations: dict[str, tuple[Path, str]] = {}
        for name, shard in shards.items():
            if (other := self._locations.setdefault(short(name), (paths[shard], name))[1]) != name:
                raise CheckpointError(f"tensors {other} and {name} are both {short(name)}")
        #: The names of the tensors that a layer has asked for, with `require`.
        self.required: set[str] = set()
        self.total_bytes = sum(path.stat().st_size for path in paths.values())

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def stored_name(self, name: str) -> str:
        """Returns a tensor's name as it is written in its file."""
        return self._locate(name)[1]

    def describe(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """Returns the shape and the dtype of a floating-point tensor without reading its values."""
        path, stored_name = self._locate(name)
        with _open(path) as file:
            header = file.get_slice(stored_name)
            shape, dtype = header.get_shape(), header.get_dtype()
        if dtype not in _DTYPES:
            raise CheckpointError(f"tensor {name} is stored as {dtype}, which is not supported")
        return tuple(shape), jnp.dtype(_DTYPES[dtype])

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Marks a tensor as used, and raises `CheckpointError` unless it has this shape."""
        self.required.add(name)
        if (found := self.describe(name)[0]) != shape:
            raise CheckpointError(
                f"tensor {name} has shape {found}, but config.json implies {shape}"
            )

    def view(self, name: str) -> np.ndarray:
        """Returns a tensor that is memory-mapped from its file.

        The caller must not keep it, since the file may be rewritten. Each tensor gets a mapping of
        its own, or the pages of the whole file would count as this process's memory.
        """
        (shape, dtype), (path, stored_name) = self.describe(name), self._locate(name)
        with path.open("rb") as file:  # `describe` has checked the header
            header = file.read(int.from_bytes(file.read(8), "little"))
            offset = file.tell() + json.loads(header)[stored_name]["data_offsets"][0]
            return np.asarray(np.memmap(file, dtype, "r", offset, shape))

    def integers(self, name: str) -> np.ndarray:
        """Reads and returns a tensor that must be a vector of integers."""
        path, stored_name = self._locate(name)
        with _open(path) as file:
            header = file.get_slice(stored_name)
            if header.get_dtype() not in ("I32", "I64") or len(header.get_shape()) != 1:
                raise CheckpointError(f"tensor {name} is not a vector of integers")
            return file.get_tensor(stored_name)

    def _locate(self, name: str) -> tuple[Path, str]:
        """Returns the file that holds a tensor, and the tensor's name in that file."""
        if name not in self._locations:
            raise CheckpointError(f"the weights have no tensor {name}")
        return self._locations[name]


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    """Opens a safetensors file, and turns the library's errors into `CheckpointError`."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path.name} is damaged or incomplete: {error}") from error
