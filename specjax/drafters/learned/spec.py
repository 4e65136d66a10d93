"""What is static about a learned drafter: its config, and the target that it is for."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any, Self

from specjax_models import Card
from specjax_models.devices.backends import Backend
from specjax_models.families import llama
from specjax_models.families.base import Config, Family
from specjax_models.nn.architecture import Architecture


class _Names(dict[str, tuple[str, ...]]):
    def __missing__(self, role: str) -> tuple[str, ...]:
        return (role,)


#: Layers are stored under Llama's names, and any other part under its role.
FAMILY = Family(llama.architecture, {}, _Names(llama.FAMILY.modules))


@dataclasses.dataclass(frozen=True, repr=False)
class Spec:
    """`text` is the config as JSON: Llama's fields for the layers, and the drafter's own.

    `notes` say where the weights came from. They take no part in comparisons.
    """

    text: str
    backend: Backend
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, fields: Mapping[str, Any], backend: Backend, **notes: Any) -> Self:
        return cls(json.dumps(fields, sort_keys=True), backend, notes)

    @functools.cached_property
    def config(self) -> Config:
        return Config(json.loads(self.text))

    @functools.cached_property
    def architecture(self) -> Architecture:
        c, unused = self.config, {"vocab_size": 1, "max_position_embeddings": 2**31 - 1}
        a = llama.architecture(Config(unused | {k: v for k, v in c.fields.items() if v}))
        bias = a.qkv_bias or c.flag("qkv_bias", False)
        norms = c.flag("head_norms", False)
        return dataclasses.replace(a, qkv_bias=bias, head_norms=norms, tied_head=False)

    def require_fit(self, name: str, target: Card) -> None:
        """A published checkpoint states only some of these facts."""
        if target.width is None:
            raise ValueError(
                f"{name} needs the target's features and embedding, and {target.name!r} shares "
                "none: it is an encoder-decoder, or came from from_function without head and embed"
            )
        labels = {"hidden_size": "width", "vocab_size": "vocabulary size"}
        labels |= {"target_layers": "number of layers", "token_mapping": "token mapping"}
        for field, found in facts_of(target).items():
            made_for = self.config.fields.get(field)
            fits = made_for == found or (
                field == "token_mapping" and target.tokenizer.has_mapping(str(made_for))
            )
            if None not in (made_for, found) and not fits:
                raise ValueError(
                    f"this {name} drafter does not fit the target {target.name!r}: it is for a "
                    f"{labels[field]} of {made_for!r:.60}, and the target's is {found}"
                )

    def __repr__(self) -> str:
        return self.text


def facts_of(target: Card) -> dict[str, Any]:
    return {
        "hidden_size": target.width,
        "vocab_size": target.vocab_size,
        "target_layers": target.layers,
        "token_mapping": target.tokenizer.mapping_digest if target.tokenizer.pieces else None,
    }
