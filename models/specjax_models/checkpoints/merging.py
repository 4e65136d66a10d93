"""This module merges a LoRA adapter into its base's tensors, one tensor at a time.

The result is the model that was trained, which PEFT computes before it merges. So if an adapter
changes only one of a tied embedding and head, the other stays as it was, and they are untied.
"""

import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping

import ml_dtypes
import numpy as np

from specjax_models.checkpoints.adapters import CONFIG, Adapter
from specjax_models.checkpoints.tensor_reader import NamedTensors, short_name
from specjax_models.contract.digests import array_digest, text_digest
from specjax_models.families.base import Family
from specjax_models.files import CheckpointError

_ROWS = 256  # merged at once, so that no whole tensor is held in float32
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_BIAS = re.compile(r"(.+)\.lora_B(?:\.default)?\.bias")
# PEFT keeps the base's own tensor under the first two, and its trained copy under the third.
_FROZEN = re.compile(r"\.(base_layer|original_module)(?=\.)")
_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_FUSED = ("gate_up_proj", "down_proj")  # in the order in which PEFT wraps them, from the inside


@dataclasses.dataclass(frozen=True)
class _Update:
    """An `_Update` adds `scale * left @ right` to a tensor, or `scale * left` to a bias."""

    left: np.ndarray
    right: np.ndarray | None
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the tensor that it is for."""
        if self.right is None:
            return self.left.shape
        return (*self.left.shape[:-1], self.right.shape[-1])

    def transposed(self) -> "_Update":
        """Returns the update of the transposed matrix."""
        assert self.right is not None
        return _Update(self.right.mT, self.left.mT, self.scale)

    def applied(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Returns the updated values, which are summed in float32 and then rounded to `dtype`."""
        left = self.scale * self.left.astype(np.float32)
        if self.right is None:
            return (values.astype(np.float32) + left).astype(dtype)
        right, merged = self.right.astype(np.float32), np.empty(values.shape, dtype)
        for matrix in np.ndindex(values.shape[:-2]):
            for first in range(0, values.shape[-2], _ROWS):
                rows = (*matrix, slice(first, first + _ROWS))
                merged[rows] = values[rows].astype(np.float32) + left[rows] @ right[matrix]
        return merged


def resized_vocabulary(adapter: Adapter, family: Family) -> int | None:
    """Returns the rows of the embedding that an adapter has saved whole, or None if it has none."""
    for key, values in adapter.tensors.items():
        if _whole_name(key, family) == family.tied_names[0] and values.ndim == 2:
            return len(values)
    return None


class Merged(NamedTensors):
    """`Merged` shows a base's tensors with an adapter merged in.

    Args:
        base: The tensors of the base, widened if they are quantized.
        adapter: Each of its tensors is used, or refused by name, or named in a warning.
        family: The base's family.
        is_tied: Whether the base's config ties the head to the embedding.
        is_harmless: Tells the names of tensors that have no effect on the logits of a text.
        dtype: The dtype that the model is asked for, if any.

    Attributes:
        digest: A digest of all that the adapter changes, which is the same on every machine.
    """

    def __init__(
        self,
        base: NamedTensors,
        adapter: Adapter,
        family: Family,
        *,
        is_tied: bool,
        is_harmless: Callable[[str], object],
        dtype: str | None,
    ) -> None:
        super().__init__({name: base.stored_name(name) for name in base}, base.total_bytes)
        self._base, self._adapter, self._family, self._dtype = base, adapter, family, dtype
        self._replacements: dict[str, np.ndarray] = {}
        self._updates: dict[str, _Update] = {}
        self._base_digests: dict[str, str] = {}
        self._origins = {name: name for name in base}  # the base's tensor that each starts from
        self._tied = self._tied_pair() if is_tied else ()
        self._origins |= {n: next(o for o in family.tied_names if o in base) for n in self._tied}

        self._left_out = {key for key in adapter.tensors if is_harmless(self._short(key))}
        used = {key: adapter.tensors[key] for key in adapter.tensors.keys() - self._left_out}
        self._take(dict(sorted(used.items())))
        self._changed = self._replacements.keys() | self._updates.keys()
        if self._changed.intersection(self._tied):  # each of the two is now a tensor of its own
            self._stored_names = {**{name: name for name in self._tied}, **self._stored_names}
        if family.embedding_copies and self._changed.intersection(family.tied_names[:-1]):
            raise CheckpointError("an adapter that changes an encoder's embedding is not supported")
        scales = {name: update.scale for name, update in self._updates.items()}
        stored = {self._short(k): array_digest(x) for k, x in used.items()}
        self.digest = text_digest([stored, scales])

    def describe(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        shape, dtype = self._base.describe(self._origins.get(name, name))
        if name not in self._changed:
            return shape, dtype
        is_narrow = self._dtype != "float32" and dtype == ml_dtypes.bfloat16
        return self._shape(name), dtype if is_narrow else np.dtype(np.float32)

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if name in self._replacements and (found := self._shape(name)) != shape:
            raise CheckpointError(
                f"the adapter's {name} has shape {found}, but the base's config implies {shape}"
            )
        super().require(name, shape)

    def view(self, name: str) -> np.ndarray:
        values = self._base.view(self._origins.get(name, name))
        if name not in self._changed:
            return values
        if name not in self._base_digests:
            self._base_digests[name] = array_digest(values)
        values, dtype = self._replacements.get(name, values), self.describe(name)[1]
        if name in self._updates:
            return self._updates[name].applied(values, dtype)
        return values.astype(dtype, copy=False)

    def warn_of_unused(self) -> None:
        """Warns of the adapter's tensors that no layer has read, such as a vision tower's."""
        if unused := self._left_out | (self._changed - self.required).difference(self._tied):
            warnings.warn(
                f"the adapter {self._adapter.name!r} also changes parts that have no effect on a "
                f"text's logits, which are left out: {min(unused)} and {len(unused) - 1} more",
                stacklevel=2,
            )

    def base_digests(self, read: Mapping[str, str]) -> dict[str, str]:
        """Returns the digests of the tensors that were `read`, as they were before merging.

        A merged tensor's last bits depend on the machine, so they must not identify a model.
        """
        names = {key: key.partition("[")[0] for key in read}  # fused experts are read one by one
        return {
            key: self._base_digests.get(name, read[key])
            for key, name in names.items()
            if self._origins[name] == name or name not in self._family.tied_names[1:]
        }

    def _tied_pair(self) -> tuple[str, ...]:
        """Returns the names of the embedding and the head, unless the base stores them unlike."""
        base, names = self._base, self._family.tied_names
        pair = embedding, head = names[0], names[-1]
        has_both = embedding in base and head in base
        if has_both and not np.array_equal(base.view(embedding), base.view(head)):
            return ()
        return pair if any(name in base for name in names) else ()

    def _take(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Sorts the adapter's tensors into replacements and updates, and checks that they fit."""
        factors: dict[tuple[str, bool], dict[str, np.ndarray]] = {}
        copies = {}
        for key, values in tensors.items():
            if found := _FACTOR.fullmatch(key):
                factors.setdefault((found[1], bool(found[2])), {})[found[3]] = values
            elif found := _BIAS.fullmatch(key):
                scale = self._adapter.rank_and_scale(found[1])[1]
                self._add(f"{self._short(found[1])}.bias", _Update(values, None, scale), key)
            elif (name := _whole_name(key, self._family)) not in self._origins:
                raise CheckpointError(f"the adapter's tensor {key} has no place in the base")
            elif not _FROZEN.search(key):
                copies[name] = values
            else:  # the base's own tensor, as it was in training, so a tie holds for it
                shared = self._tied if name in self._tied else [name]
                self._replacements |= dict.fromkeys(shared, values)
        self._replacements |= copies
        for (module, is_embedding), pair in factors.items():
            if pair.keys() != {"A", "B"} or any(factor.ndim != 2 for factor in pair.values()):
                raise CheckpointError(
                    f"the adapter needs two matrices for {module}, lora_A and lora_B"
                )
            self._add_factors(module, pair["A"], pair["B"], is_embedding)

    def _add_factors(self, module: str, a: np.ndarray, b: np.ndarray, is_embedding: bool) -> None:
        """Adds the update `b @ a` of a module's matrix, or of its fused experts."""
        inner, depth = re.subn(r"\.base_layer", "", module)
        fused = [p for p in _FUSED if self._adapter.targets_parameter(f"{inner}.{p}")]
        name = self._short(f"{module}.weight")
        if name not in self._origins and depth < len(fused):
            return self._add_experts(f"{inner}.{fused[-1 - depth]}", a, b)
        is_parameter = self._adapter.targets_parameter(f"{module}.weight")
        rank, scale = self._adapter.rank_and_scale(f"{module}.weight" if is_parameter else module)
        if (len(a), b.shape[1]) != (rank, rank):
            raise CheckpointError(
                f"the adapter's matrices for {module} have shapes {a.shape} and {b.shape}, but "
                f"{CONFIG} gives it the rank {rank}"
            )
        # As in PEFT, the kind of the base's layer decides this, whatever fan_in_fan_out says.
        is_by_input = is_embedding or (
            self._family.transposed and name not in self._family.tied_names
        )
        update = _Update(b, a, scale)
        return self._add(name, update.transposed() if is_by_input else update, module)

    def _add_experts(self, path: str, a: np.ndarray, b: np.ndarray) -> None:
        """Adds the update of a layer's experts, whether the base stores them fused or apart.

        The rows of `a` go by expert and then by rank, and the columns of `b` the other way round.
        """
        name, (rank, scale) = self._short(path), self._adapter.rank_and_scale(path)
        if len(a) % rank or b.shape[1] != len(a):
            raise CheckpointError(f"the adapter's matrices for {path} do not have the rank {rank}")
        left = b.reshape(len(b), rank, -1).transpose(2, 0, 1)
        right = a.reshape(-1, rank, a.shape[1])
        if name in self._origins:
            update = _Update(left, right, scale)
            return self._add(
                name, update.transposed() if self._family.interleaved_experts else update, path
            )
        module, _, parts = name.removesuffix("_proj").rpartition(".")
        if f"{module}.{len(left)}.down_proj.weight" in self._origins:
            raise CheckpointError(f"the adapter's {path} has fewer experts than the base")
        for expert, rows in enumerate(left):
            names = [f"{module}.{expert}.{part}_proj.weight" for part in parts.split("_")]
            for own, share in zip(names, np.array_split(rows, len(names)), strict=True):
                self._add(own, _Update(share, right[expert], scale), path)
        return None

    def _add(self, name: str, update: _Update, key: str) -> None:
        """Adds a tensor's update, or raises `CheckpointError` if it does not fit."""
        if name not in self._origins or name in self._updates:
            raise CheckpointError(f"the adapter's update of {key} has no place in the base")
        if update.shape != self._shape(name):
            raise CheckpointError(
                f"the adapter's update of {key} has shape {update.shape}, and the base's tensor "
                f"has {self._shape(name)}: it was made for another model"
            )
        self._updates[name] = update

    def _shape(self, name: str) -> tuple[int, ...]:
        if name in self._replacements:
            return self._replacements[name].shape
        return self._base.describe(self._origins[name])[0]

    def _short(self, key: str) -> str:
        return short_name(key, self._family.prefixes, self._family.renames)


def _whole_name(key: str, family: Family) -> str:
    """Returns the name of the base's tensor that an adapter's tensor would replace."""
    return short_name(_COPY.sub("", _FROZEN.sub("", key)), family.prefixes, family.renames)
