"""This module expands the arguments of `bench` into settings, and checks them before any runs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from specjax.benchmark.records import PLAIN, Setting
from specjax.core import LogitsProcessor
from specjax.decoder.decoder import Decoder
from specjax.support.descriptions import describe
from specjax.support.validation import integer, is_list, plain, real
from specjax_models import Model

MAX_SETTINGS, MAX_BATCH = 10_000, 4096

_KEYWORDS = ("draft", "k", "tree", "rule", "layout", "draft_processors")

Point = tuple[int, float, int | None]  # a batch size, a temperature and a prompt length


def points_of(batch_size: Any, temperature: Any, context: Any) -> list[Point]:
    """Returns every combination of the arguments, each of which is one value or a list."""
    axes = (
        _values("batch_size", batch_size, lambda n, x: integer(n, x, minimum=1, maximum=MAX_BATCH)),
        _values("temperature", temperature, lambda name, x: real(name, x, maximum=1e30)),
        _values("context", context, lambda n, x: None if x is None else integer(n, x, minimum=1)),
    )
    _check_count(len(axes[0]) * len(axes[1]) * len(axes[2]))
    return list(itertools.product(*axes))


def variants_of(methods: Mapping[str, Any] | None, k: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the name and `Decoder` keywords of plain decoding, and of each method at each k."""
    if not isinstance(methods, Mapping) or not methods:
        raise ValueError("bench needs a `draft`, or `methods` that map names to keywords")
    yield PLAIN, {"k": 0}
    for name, method in methods.items():
        if not isinstance(name, str) or not name.strip() or name == PLAIN:
            raise ValueError(f"a method needs a name other than {PLAIN!r}, not {name!r:.60}")
        keywords = dict(method) if isinstance(method, Mapping) else {"draft": method}
        if unknown := keywords.keys() - set(_KEYWORDS):
            raise ValueError(
                f"the method {name!r} takes {', '.join(_KEYWORDS)}, not {min(unknown)}"
            )
        if keywords.get("draft") is None:
            raise ValueError(f"the method {name!r} has no draft; plain decoding always runs")
        for each in _values("k", keywords.get("k", k), lambda _, value: value):
            yield name, keywords | {"k": each}


def settings_of(
    target: Model,
    variants: Sequence[tuple[str, Mapping[str, Any]]],
    points: Sequence[Point],
    processors: Sequence[LogitsProcessor],
) -> dict[Setting, Decoder]:
    """Returns the decoder of each variant at each point, keyed by its `Setting`.

    The settings are in the order of the points, and at each point in that of the variants.
    """
    _check_count(len(variants) * len(points))
    decoders = [_decoder(target, name, processors=processors, **own) for name, own in variants]
    return {
        Setting(
            method=name,
            k=own["k"] if isinstance(own["k"], int | str | None) else describe(own["k"]),
            batch_size=batch_size,
            temperature=temperature,
            context=context,
            exact=decoder.rule.exact,
            depth=decoder.extent.depth,
        ): decoder
        for batch_size, temperature, context in points
        for (name, own), decoder in zip(variants, decoders, strict=True)
    }


def _decoder(target: Model, name: str, **keywords: Any) -> Decoder:
    """Returns a method's decoder. An error in its keywords gets a note that names the method."""
    try:
        return Decoder(target, **keywords)
    except (ValueError, TypeError) as error:
        error.add_note(f"That is in the method {name!r}")
        raise


def _values(name: str, values: Any, check: Callable[[str, Any], Any]) -> list[Any]:
    """Returns the checked and distinct values of an argument that is one value or a list."""
    values = values if is_list(values := plain(values)) else [values]
    _check_count(len(values))
    if not (found := [check(name, plain(x)) for x in values]):
        raise ValueError(f"{name} needs at least one value")
    return list({describe(value): value for value in found}.values())


def _check_count(count: int) -> None:
    """Raises ValueError if a sweep would have more than `MAX_SETTINGS` settings."""
    if count > MAX_SETTINGS:
        raise ValueError(f"the sweep has {count:,} settings, and the most is {MAX_SETTINGS:,}")
