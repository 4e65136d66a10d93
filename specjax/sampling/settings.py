"""Each row's settings, as arrays."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax_models.contract.digests import text_digest

#: The shape of one row, for each optional setting that is present.
Shapes = Mapping[str, tuple[int, ...]]

PADDING = -1


@dataclasses.dataclass(frozen=True, slots=True)
class Request:
    """One prompt. Its key is `fold_in(key(seed), index)`, and its budget fits the context.

    `continues_text` says whether the output goes on from the prompt's own text, and so keeps the
    space that it starts with. An answer in a chat starts a new text. It is None where the tokenizer
    spells both alike. The fields after it are those of `Settings`, and None where they are off.
    """

    tokens: Sequence[int]
    k: int = 0
    max_new_tokens: int = 0
    temperature: float = 0.0
    seed: int = 0
    index: int = 0
    n: int = 1
    continues_text: bool | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    draft_temperature: float | None = None
    draft_top_k: int | None = None
    draft_top_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    min_new_tokens: int | None = None
    bias_ids: tuple[int, ...] | None = None
    bias_values: tuple[float, ...] | None = None
    stop_token_ids: tuple[int, ...] | None = None
    stop_bytes: tuple[bytes, ...] | None = None
    grammar: bytes | None = None

    @property
    def stops(self) -> list[bytes]:
        return [stop[::-1] for stop in self.stop_bytes or ()]

    @property
    def keeps_first_space(self) -> bool | None:
        """`continues_text`, if the round must know it to match stop strings or a grammar."""
        return self.continues_text if self.stop_bytes or self.grammar else None


def _optional(dtype: type, off: float, *least: int) -> Any:
    """`off` changes nothing, and pads a list. `least` is a list's smallest shape."""
    return struct.field(default=None, metadata={"dtype": dtype, "off": off, "least": least})


class Settings(struct.PyTreeNode):
    """What may differ between rows. These are leaves, so changing a value compiles nothing.

    A setting that no row uses is None, and costs nothing. The fields from `bias_ids` on are the
    round's own encodings, which plug-ins should not read.

    Attributes:
        draft_temperature: Like the next two, negative where the draft follows the target.
        stop_bytes: Each stop string's UTF-8, backwards.
        grammar: The UTF-8 of an llguidance grammar, so that a state is whole without a registry.
        keeps_first_space: 1 where those two see the space that the output's first token starts
            with, although the tokenizer drops it at the start of a text.
    """

    temperature: Float[Array, " batch"]
    max_new_tokens: Int[Array, " batch"]
    k: Int[Array, " batch"]
    top_k: Int[Array, " batch"] | None = _optional(np.int32, 0)
    top_p: Float[Array, " batch"] | None = _optional(np.float32, 1)
    min_p: Float[Array, " batch"] | None = _optional(np.float32, 0)
    draft_temperature: Float[Array, " batch"] | None = _optional(np.float32, -1)
    draft_top_k: Int[Array, " batch"] | None = _optional(np.int32, -1)
    draft_top_p: Float[Array, " batch"] | None = _optional(np.float32, -1)
    repetition_penalty: Float[Array, " batch"] | None = _optional(np.float32, 1)
    presence_penalty: Float[Array, " batch"] | None = _optional(np.float32, 0)
    frequency_penalty: Float[Array, " batch"] | None = _optional(np.float32, 0)
    no_repeat_ngram_size: Int[Array, " batch"] | None = _optional(np.int32, 0)
    min_new_tokens: Int[Array, " batch"] | None = _optional(np.int32, 0)
    bias_ids: Int[Array, "batch biases"] | None = _optional(np.int32, PADDING, 32)
    bias_values: Float[Array, "batch biases"] | None = _optional(np.float32, 0, 32)
    stop_token_ids: Int[Array, "batch ids"] | None = _optional(np.int32, PADDING, 16)
    stop_bytes: Int[Array, "batch stops bytes"] | None = _optional(np.int16, PADDING, 4, 32)
    grammar: Int[Array, "batch source"] | None = _optional(np.int16, PADDING, 1024)
    keeps_first_space: Int[Array, " batch"] | None = _optional(np.int8, 0)

    @classmethod
    def of(cls, requests: Sequence["Request"], shapes: Shapes) -> Self:
        def column(name: str, dtype: type) -> Any:
            return np.array([getattr(request, name) for request in requests], dtype)

        optional: dict[str, Any] = {}
        for name, shape in shapes.items():
            optional[name] = np.full((len(requests), *shape), _OFF[name], OPTIONAL[name]["dtype"])
            for row, request in enumerate(requests):
                if (value := getattr(request, name)) is not None:
                    _fill(optional[name], row, value)
        always = {name: column(name, np.int32) for name in ("max_new_tokens", "k")}
        return cls(temperature=column("temperature", np.float32), **always, **optional)

    @property
    def shapes(self) -> Shapes:
        present = {name: getattr(self, name) for name in OPTIONAL}
        return {name: leaf.shape[1:] for name, leaf in present.items() if leaf is not None}

    @property
    def starts_text(self) -> Bool[Array, " batch"]:
        """Whether a row's first new token is spelled as at the start of a text."""
        keeps = self.keeps_first_space
        return jnp.ones_like(self.k, bool) if keeps is None else keeps == 0

    def for_draft(self) -> Self:
        changes = {}
        for name in "temperature", "top_k", "top_p":
            if (own := getattr(self, f"draft_{name}")) is not None:
                usual = getattr(self, name)
                changes[name] = jnp.where(own >= 0, own, _OFF[name] if usual is None else usual)
        return self.replace(**changes)

    def described(self, row: int) -> tuple[str, ...]:
        """The optional settings that a row uses, whatever its neighbours use."""
        scalars = []
        lists: dict[str, list[Any]] = collections.defaultdict(list)
        for name in self.shapes:
            values = np.asarray(getattr(self, name)[row])
            if not (used := values != _OFF[name]).any():
                continue
            if values.ndim:
                lists[keyword(name)] += [np.argwhere(used).tolist(), values[used].tolist()]
            else:
                scalars.append(f"{name}={values!s}")
        return (*scalars, *(f"{name}#{text_digest(items)}" for name, items in lists.items()))


OPTIONAL = {f.name: f.metadata for f in dataclasses.fields(Settings) if "off" in f.metadata}
_OFF = {name: metadata["off"] for name, metadata in OPTIONAL.items()}
_KEYWORDS = {"bias_ids": "logit_bias", "bias_values": "logit_bias", "stop_bytes": "stop"}


def keyword(field: str) -> str:
    """What users call a field."""
    return _KEYWORDS.get(field, field)


def shapes_for(requests: Sequence["Request"], *, reserve: bool = False) -> Shapes:
    """The settings that any of them uses, or with `reserve` even gives a value that is off.

    Lists get a power of two, so that few shapes occur.
    """
    shapes = {}
    for name, metadata in OPTIONAL.items():
        values = (getattr(request, name) for request in requests)
        if used := {_shape(v) for v in values if v is not None and (reserve or v != _OFF[name])}:
            needed = map(max, zip(metadata["least"], *used, strict=True))
            shapes[name] = tuple(1 << (size - 1).bit_length() for size in needed)
    return shapes


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, tuple) and isinstance(value[0], bytes):
        return len(value), max(map(len, value))
    return (len(value),) if isinstance(value, tuple | bytes) else ()


def _fill(array: np.ndarray, index: int, value: Any) -> None:
    if array.ndim == 1:
        array[index] = value
    elif array.ndim == 2:
        array[index, : len(value)] = list(value)
    else:
        for position, item in enumerate(value):
            _fill(array[index], position, item)
