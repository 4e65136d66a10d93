"""What is being checked, as a decoder around any target."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from specjax.checker.bench import Step
from specjax.decoder import Decoder, as_drafter
from specjax.describing import describe
from specjax.drafters import Context, Draft, Drafter
from specjax.processing import LogitsProcessor
from specjax.randomness import Stream
from specjax.round import step
from specjax.rules import AcceptanceRule
from specjax_models import Model

AnyDraft = Model | Drafter | Callable[[], Drafter] | Callable[[Model], Drafter] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject:
    draft: AnyDraft
    rule: str | AcceptanceRule
    processors: Sequence[LogitsProcessor]
    draft_processors: Sequence[LogitsProcessor] | None
    k: int
    step: Step
    sampling: Mapping[str, Any]

    def around_toy(self, pair: Sequence[Model], layout: str) -> Decoder:
        """The toy draft takes the place of every model that the drafter has or asks for.

        Whether the drafter accepts the toy is left for the caller to ask.
        """

        def is_model(node: Any) -> bool:
            return isinstance(node, Model)

        target, draft = pair
        drafter = as_drafter(self._draft(draft))
        drafter = jax.tree.map(lambda x: draft if is_model(x) else x, drafter, is_leaf=is_model)
        return self._decoder(target, draft, layout).replace(drafter=drafter)

    def around(self, target: Model, layout: str) -> Decoder:
        """A drafter that asks for a model gets the target, as does the built-in one."""
        return self._decoder(target, self._draft(target), layout)

    def __str__(self) -> str:
        draft = self.draft.card.name if isinstance(self.draft, Model) else describe(self.draft)
        parts = [
            "the built-in drafter" if self.draft is None else f"the drafter {draft}",
            f"the {self.rule} rule" if isinstance(self.rule, str) else describe(self.rule),
            *(describe(each) for each in self.processors),
            *(f"{describe(each)} for the draft" for each in self.draft_processors or ()),
            *(f"{name}={value!r}" for name, value in self.sampling.items()),
            *([] if self.step is step else [f"the round {describe(self.step)}"]),
        ]
        return ", ".join(part if len(part) <= 80 else f"{part:.77}..." for part in parts)

    def _draft(self, model: Model) -> Any:
        if self.draft is None:
            return model
        if isinstance(self.draft, Model | Drafter) or not callable(self.draft):
            return self.draft
        return built(self.draft, model)

    def _decoder(self, target: Model, draft: Any, layout: str) -> Decoder:
        return Decoder(
            target,
            draft=draft,
            k=self.k,
            rule=self.rule,
            layout=layout,
            processors=self.processors,
            draft_processors=self.draft_processors,
        )


class Rote(Drafter):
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
