"""What is being checked, as a decoder around any target."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from specjax.checker.harness import Step
from specjax.checker.toy import Toy, foreign
from specjax.controllers import Controller, Fixed
from specjax.core.context import Context
from specjax.core.draft import Draft
from specjax.core.processor import LogitsProcessor
from specjax.core.randomness import Stream
from specjax.decoder.decoder import Decoder
from specjax.decoder.method import KLike, TreeLike
from specjax.drafters import Drafter
from specjax.drafters.by_name import DraftLike, as_drafter
from specjax.round import step
from specjax.rules import AcceptanceRule
from specjax.support.descriptions import describe
from specjax.support.validation import is_list
from specjax_models import Card, Model

AnyDraft = DraftLike | Callable[[], DraftLike] | Callable[[Model], DraftLike]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject:
    """`card` is the real target's, if there is one."""

    draft: AnyDraft
    card: Card | None
    tree: TreeLike
    rule: str | AcceptanceRule
    processors: Sequence[LogitsProcessor]
    draft_processors: Sequence[LogitsProcessor] | None
    k: KLike
    step: Step
    sampling: Mapping[str, Any]

    def around_toy(self, pair: Sequence[Toy], layout: str) -> Decoder:
        """The toy draft takes the place of every model that the drafter has or asks for."""
        target, draft = pair

        def resolved(given: Any) -> Drafter:
            made = _made(given, draft)
            return as_drafter(made, self.card if self.card and made is given else target.card)

        return self._decoder(
            target, _swap(as_drafter(self._each(resolved), target.card), draft), layout
        )

    def around(self, target: Model, layout: str) -> Decoder:
        """A drafter that asks for a model gets the target, as does the built-in one."""
        return self._decoder(target, self._each(lambda given: _made(given, target)), layout)

    def __str__(self) -> str:
        def name(draft: Any) -> str:
            if is_list(draft):
                return ", then ".join(map(name, draft))
            return draft.card.name if isinstance(draft, Model) else _named(draft)

        parts = [
            "the built-in drafter" if self.draft is None else f"the drafter {name(self.draft)}",
            *([] if self.tree is None else [f"the tree {describe(self.tree)}"]),
            *([f"the controller {_named(self.k)}"] if isinstance(self.k, str | Controller) else []),
            f"the {self.rule} rule" if isinstance(self.rule, str) else describe(self.rule),
            *(describe(each) for each in self.processors),
            *(f"{describe(each)} for the draft" for each in self.draft_processors or ()),
            *(f"{name}={value!r}" for name, value in self.sampling.items()),
            *([] if self.step is step else [f"the round {describe(self.step)}"]),
        ]
        return ", ".join(part if len(part) <= 80 else f"{part:.77}..." for part in parts)

    def _each(self, convert: Callable[[Any], Any]) -> Any:
        given: Any = self.draft
        return list(map(convert, given)) if is_list(given) else convert(given)

    def _decoder(self, target: Model, draft: Any, layout: str) -> Decoder:
        return Decoder(
            target,
            draft=draft,
            k=Fixed() if self.k is None else self.k,  # the default would price a toy draft out
            tree=self.tree,
            rule=self.rule,
            layout=layout,
            processors=self.processors,
            draft_processors=self.draft_processors,
        )


def _made(given: Any, model: Model) -> Any:
    if given is None:
        return model
    is_maker = callable(given) and not isinstance(given, Model | Drafter)
    return built(given, model) if is_maker else given


def _named(part: Any) -> str:
    return part if isinstance(part, str) else describe(part)


def _swap(drafter: Drafter, toy: Toy) -> Drafter:
    def is_part(node: Any) -> bool:
        return isinstance(node, Model | Drafter) and node is not drafter

    def swap(part: Any) -> Any:
        if isinstance(part, Model):
            return foreign(toy) if drafter.translates else toy
        return _swap(part, toy) if isinstance(part, Drafter) else part

    return jax.tree.map(swap, drafter, is_leaf=is_part)


class DeterministicDrafter(Drafter):
    """Proposes without chance, and sometimes fewer tokens than it may."""

    def propose(self, state: Any, context: Context, stream: Stream) -> tuple[Draft, Any]:
        text, length = context.tokens, context.length[:, None]
        seen = jnp.where(jnp.arange(text.shape[1])[None, :] < length, text, 0).sum(axis=1)
        tokens = (seen[:, None] + length * jnp.arange(context.k)[None, :]) % context.vocab_size
        return Draft(tokens, context.limit - (seen % 3 == 0)), state


def built(maker: Callable[..., Any], model: Model | None = None) -> Any:
    """Calls a class or a function with nothing, or with `model` if it requires one by that name."""
    parameters = inspect.signature(maker).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    if not required:
        return maker()
    if model is not None and required == ["model"]:
        return maker(model=model)
    raise ValueError(f"{describe(maker)} needs {', '.join(required)}: give an instance of it")
