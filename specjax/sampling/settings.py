"""This module declares each sampling setting, and holds the settings of requests and of rows."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax.support.validation import integer, real
from specjax_models.contract.digests import text_digest

#: The shape of one row, for each optional setting that is present.
Shapes = Mapping[str, tuple[int, ...]]

PADDING = -1
HUGE = 1e30  # a bound on temperatures and biases; anything that float32 holds would do


@dataclasses.dataclass(frozen=True)
class Declaration:
    """A `Declaration` says how an optional setting is stored, checked and described.

    Attributes:
        dtype: That of its array.
        off: The value that changes nothing. It also pads a list.
        check: For a number that users give under the field's name, what validates it.
        help: For such a number, the help of its flag on the command line.
        least: For a list, the smallest shape of one row.
        keyword: The keyword that it encodes, if that has another name.
    """

    dtype: type
    off: float
    check: Callable[[str, Any], Any] | None = None
    help: str | None = None
    least: tuple[int, ...] = ()
    keyword: str | None = None


def _declared(*arguments: Any, **keywords: Any) -> Any:
    return struct.field(default=None, metadata={Declaration: Declaration(*arguments, **keywords)})


def _count(help: str, off: int = 0) -> Any:
    return _declared(np.int32, off, functools.partial(integer, maximum=2**31 - 1), help)


def _number(help: str, off: float, low: float, high: float) -> Any:
    return _declared(np.float32, off, functools.partial(real, minimum=low, maximum=high), help)


_Ints = Int[Array, " batch"] | None
_Floats = Float[Array, " batch"] | None


class Settings(struct.PyTreeNode):
    """`Settings` holds each row's sampling settings as arrays, so a new value compiles nothing.

    A setting that no row uses is None, and costs nothing. The fields from `bias_ids` on are the
    round's own encodings, which plug-ins should not read.

    These fields are the one table of settings: `Request`, the checks of the keywords and the flags
    of the command line are made from it.

    Attributes:
        k: The most drafts on one path.
        draft_temperature: Like the next two, negative where the draft follows the target.
        stop_bytes: Each stop string's UTF-8, backwards.
        grammar: The UTF-8 of an llguidance grammar, so that a state is whole without a registry.
        keeps_first_space: 1 where those two see the space that the output's first token starts
            with, although the tokenizer drops it at the start of a text.
    """

    temperature: Float[Array, " batch"]
    max_new_tokens: Int[Array, " batch"]
    k: Int[Array, " batch"]
    top_k: _Ints = _count("keep the N likeliest tokens")
    top_p: _Floats = _number("keep the likeliest tokens up to this mass", off=1, low=0, high=1)
    min_p: _Floats = _number(
        "drop tokens below this share of the likeliest one's probability", off=0, low=0, high=1
    )
    draft_temperature: _Floats = _number("the draft's own", off=-1, low=0, high=HUGE)
    draft_top_k: _Ints = _count("the draft's own", off=-1)
    draft_top_p: _Floats = _number("the draft's own", off=-1, low=0, high=1)
    repetition_penalty: _Floats = _number(
        "divide the logits of tokens in the text by this", off=1, low=1e-6, high=1e6
    )
    presence_penalty: _Floats = _number(
        "subtract this from tokens in the output", off=0, low=-1e6, high=1e6
    )
    frequency_penalty: _Floats = _number(
        "subtract this for each time in the output", off=0, low=-1e6, high=1e6
    )
    no_repeat_ngram_size: _Ints = _count("let no run of N tokens occur twice")
    min_new_tokens: _Ints = _count("ban stop tokens until there are N")
    bias_ids: Int[Array, "batch biases"] | None = _declared(
        np.int32, PADDING, least=(32,), keyword="logit_bias"
    )
    bias_values: Float[Array, "batch biases"] | None = _declared(
        np.float32, 0, least=(32,), keyword="logit_bias"
    )
    stop_token_ids: Int[Array, "batch ids"] | None = _declared(np.int32, PADDING, least=(16,))
    stop_bytes: Int[Array, "batch stops bytes"] | None = _declared(
        np.int16, PADDING, least=(4, 32), keyword="stop"
    )
    grammar: Int[Array, "batch source"] | None = _declared(np.int16, PADDING, least=(1024,))
    keeps_first_space: _Ints = _declared(np.int8, 0)

    @classmethod
    def of(cls, requests: Sequence["Request"], shapes: Shapes) -> Self:
        """Returns the requests' settings as NumPy arrays, with the optional ones in `shapes`."""

        def column(name: str, dtype: type) -> Any:
            return np.array([getattr(request, name) for request in requests], dtype)

        optional: dict[str, Any] = {}
        for name, shape in shapes.items():
            optional[name] = np.full(
                (len(requests), *shape), OPTIONAL[name].off, OPTIONAL[name].dtype
            )
            for row, request in enumerate(requests):
                if (value := getattr(request, name)) is not None:
                    _fill(optional[name], row, value)
        always = {name: column(name, np.int32) for name in ("max_new_tokens", "k")}
        return cls(temperature=column("temperature", np.float32), **always, **optional)

    @property
    def shapes(self) -> Shapes:
        """Returns the shape of one row, for each optional setting that is present."""
        present = {name: getattr(self, name) for name in OPTIONAL}
        return {name: leaf.shape[1:] for name, leaf in present.items() if leaf is not None}

    @property
    def starts_text(self) -> Bool[Array, " batch"]:
        """Returns whether each row's first new token is spelled as at the start of a text."""
        keeps = self.keeps_first_space
        return jnp.ones_like(self.k, bool) if keeps is None else keeps == 0

    def for_draft(self) -> Self:
        """Returns these settings with the draft's own temperature, top-k and top-p in force."""
        changes = {}
        for name in "temperature", "top_k", "top_p":
            if (own := getattr(self, f"draft_{name}")) is not None:
                usual = OPTIONAL[name].off if (given := getattr(self, name)) is None else given
                changes[name] = jnp.where(own >= 0, own, usual)
        return self.replace(**changes)

    def described(self, row: int) -> tuple[str, ...]:
        """Returns the optional settings that one row uses, as text for its manifest.

        A list appears as a digest. What the other rows use makes no difference.
        """
        scalars = []
        lists: dict[str, list[Any]] = collections.defaultdict(list)
        for name in self.shapes:
            values = np.asarray(getattr(self, name)[row])
            if not (used := values != OPTIONAL[name].off).any():
                continue
            if values.ndim:
                lists[OPTIONAL[name].keyword or name] += [
                    np.argwhere(used).tolist(),
                    values[used].tolist(),
                ]
            else:
                scalars.append(f"{name}={values!s}")
        return (*scalars, *(f"{name}#{text_digest(items)}" for name, items in lists.items()))


#: The declaration of each optional setting, by the name of its field.
OPTIONAL: dict[str, Declaration] = {
    field.name: field.metadata[Declaration]
    for field in dataclasses.fields(Settings)
    if Declaration in field.metadata
}

_OptionalFields: Any = dataclasses.make_dataclass(
    "_OptionalFields",
    [(name, Any, None) for name in OPTIONAL if name != "keeps_first_space"],
    frozen=True,
    kw_only=True,
    slots=True,
)


@dataclasses.dataclass(frozen=True, slots=True)
class Request(_OptionalFields):
    """A `Request` is one prompt with its checked settings, as Python values.

    It also has each optional field of `Settings` as a keyword, which is None where it is off.

    Attributes:
        max_new_tokens: The budget, which fits the target's context.
        index: With `seed`, it gives the request's key: `fold_in(key(seed), index)`.
        n: The number of samples.
        continues_text: Whether the output goes on from the prompt's own text, and so keeps the
            space that it starts with. An answer in a chat starts a new text. It is None where the
            tokenizer spells both alike.
    """

    tokens: Sequence[int]
    k: int = 0
    max_new_tokens: int = 0
    temperature: float = 0.0
    seed: int = 0
    index: int = 0
    n: int = 1
    continues_text: bool | None = None

    @property
    def stops(self) -> list[bytes]:
        """Returns the stop strings as UTF-8, read forwards."""
        return [stop[::-1] for stop in self.stop_bytes or ()]

    @property
    def keeps_first_space(self) -> bool | None:
        """Returns `continues_text` if stop strings or a grammar depend on it, or else None."""
        return self.continues_text if self.stop_bytes or self.grammar else None


def shapes_for(requests: Sequence[Request], *, reserve: bool = False) -> Shapes:
    """Returns the shape of one row, for each optional setting that some request uses.

    With `reserve`, a setting that is given with its off value counts too. Lists are rounded up to a
    power of two, so that few shapes occur.
    """
    shapes = {}
    for name, declared in OPTIONAL.items():
        values = (getattr(request, name) for request in requests)
        if used := {_shape(v) for v in values if v is not None and (reserve or v != declared.off)}:
            needed = map(max, zip(declared.least, *used, strict=True))
            shapes[name] = tuple(1 << (size - 1).bit_length() for size in needed)
    return shapes


def _shape(value: Any) -> tuple[int, ...]:
    """Returns the shape of a request's value: a number, a list, or a list of byte strings."""
    if isinstance(value, tuple) and isinstance(value[0], bytes):
        return len(value), max(map(len, value))
    return (len(value),) if isinstance(value, tuple | bytes) else ()


def _fill(array: np.ndarray, index: int, value: Any) -> None:
    """Writes a request's value into its row, and leaves the padding after it."""
    if array.ndim == 1:
        array[index] = value
    elif array.ndim == 2:
        array[index, : len(value)] = list(value)
    else:
        for position, item in enumerate(value):
            _fill(array[index], position, item)
