"""This module checks the keywords that describe a request."""

import difflib
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from specjax.sampling.settings import HUGE, OPTIONAL
from specjax.support.validation import MAX_K, MAX_SEED, integer, is_list, plain, real

MAX_STOPS, MAX_STOP_BYTES = 64, 256
MAX_SAMPLES = 2**24

_Int: TypeAlias = int | Sequence[int]
_Float: TypeAlias = float | Sequence[float]
_Schema: TypeAlias = Mapping[str, Any] | str | None


class Sampling(TypedDict, total=False):
    """`Sampling` gives the types of the keywords that shape and end the output.

    Each may be a list with one value per prompt.

    They apply in this order, which is that of transformers. A user's `processors` come before the
    temperature. None leaves a setting off.
    """

    logit_bias: Mapping[int, float] | Sequence[Mapping[int, float] | None] | None
    repetition_penalty: _Float | None
    presence_penalty: _Float | None
    frequency_penalty: _Float | None
    no_repeat_ngram_size: _Int | None
    min_new_tokens: _Int | None
    json_schema: _Schema | Sequence[_Schema]
    regex: str | Sequence[str | None] | None
    top_k: _Int | None
    top_p: _Float | None
    min_p: _Float | None
    draft_temperature: _Float | None
    draft_top_k: _Int | None
    draft_top_p: _Float | None
    stop: str | Sequence[str] | Sequence[Sequence[str] | None] | None
    stop_token_ids: int | Sequence[int] | Sequence[Sequence[int] | None] | None


def per_prompt(options: Mapping[str, Any], count: int) -> dict[str, list[Any]]:
    """Returns for each keyword a list with one checked value for each of `count` prompts."""
    return {name: _spread(name, plain(value), count) for name, value in options.items()}


def checked_keywords(function: str, sampling: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns `sampling`, or raises the TypeError that Python gives for an unknown keyword.

    The error names `function`, and suggests the closest keyword.
    """
    for name in sampling.keys() - SAMPLING_KEYWORDS.keys():
        close = difflib.get_close_matches(name, _CHECKS.keys() - {name}, 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}{hint}")
    return sampling


def _spread(name: str, value: Any, count: int) -> list[Any]:
    """Returns one checked value for each prompt, from a shared value or a list of them."""

    def check(item: Any) -> Any:
        is_off = item is None and name in SAMPLING_KEYWORDS
        return None if is_off else _CHECKS[name](name, plain(item))

    is_shared = not is_list(value)
    if is_list(value) and name in ("stop", "stop_token_ids"):  # a flat list serves every prompt
        is_shared = not any(item is None or is_list(plain(item)) for item in value)
    if is_shared:
        return [check(value)] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} values for {count} prompts")
    return list(map(check, value))


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must map token ids to numbers, not {value!r:.60}")
    found = {}
    for token, bias in value.items():
        token = int(token) if isinstance(token, str) and token.isdecimal() else token  # from JSON
        finite = plain(bias) != -math.inf
        bias = real(f"a value of {name}", bias, minimum=-HUGE, maximum=HUGE) if finite else bias
        found[integer(f"a token id in {name}", token)] = float(bias)
    return found


def _token_ids(name: str, value: Any) -> list[int]:
    return [integer(f"an id in {name}", token) for token in (value if is_list(value) else [value])]


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{name} must be text that is not empty, not {value!r:.60}")
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise ValueError(f"{name} is not valid Unicode: {value!r:.60}")
    return value


def _stops(name: str, value: Any) -> list[str]:
    stops = [_text("a stop string", stop) for stop in (value if is_list(value) else [value])]
    if len(stops) > MAX_STOPS or any(len(stop.encode()) > MAX_STOP_BYTES for stop in stops):
        raise ValueError(f"{name} takes up to {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes")
    return stops


def _schema(name: str, value: Any) -> str:
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        if isinstance(schema, Mapping):
            return json.dumps(dict(schema), allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from error
    raise ValueError(f"{name} must be a JSON object, as a dict or as text, not {value!r:.60}")


#: The checks of the keywords that every request has a value for.
REQUEST_KEYWORDS: dict[str, Callable[[str, Any], Any]] = {
    "k": functools.partial(integer, maximum=MAX_K),
    "max_new_tokens": integer,
    "temperature": functools.partial(real, maximum=HUGE),
    "seed": functools.partial(integer, maximum=MAX_SEED),
    "n": functools.partial(integer, minimum=1, maximum=MAX_SAMPLES),
}

#: The checks of the sampling keywords, which None turns off. Numbers come from `Settings`.
SAMPLING_KEYWORDS: dict[str, Callable[[str, Any], Any]] = {
    **{name: declared.check for name, declared in OPTIONAL.items() if declared.check},
    "logit_bias": _biases,
    "json_schema": _schema,
    "regex": _text,
    "stop": _stops,
    "stop_token_ids": _token_ids,
}
_CHECKS = REQUEST_KEYWORDS | SAMPLING_KEYWORDS
