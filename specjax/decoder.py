"""The parts of a round, as one pytree."""

import dataclasses
from collections.abc import Iterable
from typing import Self

import jax

from specjax.arguments import MAX_K, integer
from specjax.drafters import Drafter, ModelDrafter, NoDrafter
from specjax.rules import RULES, AcceptanceRule
from specjax_models import Model


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Decoder:
    """A target, a drafter and a rule. Weights are leaves: pass it to `jax.jit` as an argument.

    Args:
        target: The model whose output is wanted.
        draft: A model with the same token mapping, a `Drafter`, or None for plain decoding.
        k: The most drafts in a round. Without a draft it is 0.
        rule: "token", or an `AcceptanceRule`.
    """

    target: Model
    drafter: Drafter
    rule: AcceptanceRule
    k: int

    def __init__(
        self,
        target: Model,
        *,
        draft: Model | Drafter | None = None,
        k: int = 4,
        rule: str | AcceptanceRule = "token",
    ) -> None:
        k = integer("k", k, maximum=MAX_K)
        drafter = _drafter(draft)
        drafter.check(checked_target(target).card)
        if draft is None or k == 0:
            drafter, k = NoDrafter(), 0
        vars(self).update(target=target, drafter=drafter, rule=_rule(rule), k=k)

    def tree_flatten(self) -> tuple[tuple[Model, Drafter, AcceptanceRule], int]:
        return (self.target, self.drafter, self.rule), self.k

    @classmethod
    def tree_unflatten(cls, k: int, parts: Iterable[object]) -> Self:
        decoder = object.__new__(cls)
        vars(decoder).update(zip(("target", "drafter", "rule"), parts, strict=True), k=k)
        return decoder


def checked_target(target: Model) -> Model:
    if isinstance(target, Model):
        return target
    raise TypeError(f"target must be a model from specjax.load, not {target!r:.60}")


def _drafter(draft: Model | Drafter | None) -> Drafter:
    if draft is None:
        return NoDrafter()
    if isinstance(draft, Drafter):
        return draft
    if isinstance(draft, Model):
        return ModelDrafter(draft)
    raise TypeError(f"draft must be a model from specjax.load or a Drafter, not {draft!r:.60}")


def _rule(rule: str | AcceptanceRule) -> AcceptanceRule:
    if isinstance(rule, AcceptanceRule):
        return rule
    if isinstance(rule, str) and rule in RULES:
        return RULES[rule]
    raise ValueError(f"unknown rule {rule!r}; give {', '.join(RULES)} or an AcceptanceRule")
