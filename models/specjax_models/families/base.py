"""What a family must say about its checkpoints, and a checked reader for its config."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from specjax_models.files import CheckpointError
from specjax_models.nn.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of config.json. A null gives the method's `default`, and a bad value is named."""

    fields: Mapping[str, Any]

    def size(self, key: str, default: int | None = None) -> int:
        return self._get(key, default, "a positive integer", lambda v: type(v) is int and v > 0)

    def index(self, key: str, default: int | None = None) -> int:
        return self._get(key, default, "an integer from 0", lambda v: type(v) is int and v >= 0)

    def number(self, key: str, default: float | None = None) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 < value < math.inf

        return float(self._get(key, default, "a positive number", valid))

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, "true or false", lambda v: type(v) is bool)

    def table(self, key: str) -> Mapping[str, Any]:
        return self._get(key, {}, "an object", lambda v: isinstance(v, dict))

    def choice(self, key: str, default: Any, supported: Collection[Any]) -> Any:
        listed = " or ".join(map(repr, supported))
        return self._get(key, default, listed, lambda v: v in list(supported))

    def refuse(self, *keys: str) -> None:
        """Options that would change the logits, and are not implemented."""
        for key in keys:
            if self.fields.get(key) not in (None, {}):
                raise CheckpointError(f"config.json has {key}, which is not supported")

    def _get(self, key: str, default: Any, wanted: str, valid: Callable[[Any], bool]) -> Any:
        value = default if self.fields.get(key) is None else self.fields[key]
        if value is None:
            raise CheckpointError(f"config.json has no {key}")
        if not valid(value):
            raise CheckpointError(f"config.json has {key} = {value!r}; specjax supports {wanted}")
        return value


@dataclasses.dataclass(frozen=True)
class Family:
    """`modules` names the stored modules behind each role, with `{}` for a layer's index.

    Names may begin with any of `prefixes`, in their order. With `transposed`, the layers' matrices
    are stored as [inputs, outputs]. `defaults` stand in for absent fields, but not for null ones.
    """

    architecture: Callable[[Config], Architecture]
    defaults: Mapping[str, Any]
    modules: Mapping[str, tuple[str, ...]]
    prefixes: tuple[str, ...] = ()
    embedding_copies: tuple[str, ...] = ()  # other names under which it may be saved
    transposed: bool = False
