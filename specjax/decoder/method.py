"""This module turns the draft, k, tree and rule that users give into parts that go together."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

from specjax.controllers import CONTROLLERS, Controller, CostAware, Fixed
from specjax.core import Extent
from specjax.drafters.base import Drafter, NoDrafter
from specjax.drafters.by_name import DraftLike, as_drafter
from specjax.rules import RULES, AcceptanceRule
from specjax.support.validation import MAX_K, integer
from specjax.trees import Shape, Tree
from specjax_models import LAST, Card

KLike: TypeAlias = int | str | Controller | None
TreeLike: TypeAlias = Sequence[int] | Shape | None


@dataclasses.dataclass(frozen=True)
class Method:
    """A `Method` is a drafter, a rule and a controller that fit each other and the target."""

    drafter: Drafter
    rule: AcceptanceRule
    controller: Controller
    extent: Extent


def method_for(
    target: Card, draft: DraftLike, k: KLike, tree: TreeLike, rule: str | AcceptanceRule
) -> Method:
    """Returns the method that these keywords of `generate` describe, or raises ValueError.

    Without a draft, or at k = 0, it is plain decoding.
    """
    controller, rule, shape = _controller(k), _rule(rule), _shape(tree)
    drafter = as_drafter(draft, target)
    drafter.check(target)
    if draft is None or controller.k == 0:
        return Method(NoDrafter(), rule, Fixed(), Extent.chain(0))

    require_layers(drafter, target)
    if shape is not None:
        if (grown := drafter.with_tree(shape)) is None:
            raise ValueError(
                f"{type(drafter).__name__} cannot grow a given tree, which takes the logits after "
                "any node: use a draft model with the target's tokenizer, early exit or a table"
            )
        drafter = grown
    if k is None and not (own := drafter.extent(None)).branches:
        controller = CostAware(max(CostAware.k, own.depth))
    extent = drafter.extent(controller.k)
    if extent.width > MAX_K:
        raise ValueError(f"this draft has {extent.width} tokens a round, and the most is {MAX_K}")
    if rule.needs_sampled_children and extent.picked:
        raise ValueError(
            f"{type(rule).__name__} is for children that are drawn from q, and this tree keeps "
            "those with the best scores. They are no draws from q, so its p/q would not be exact: "
            'use the "token" rule, which takes them as point masses'
        )
    rule.require_shape(extent.branches)
    # The extent carries k, so two spellings of one size share their compiled programs.
    return Method(drafter, rule, Fixed() if type(controller) is Fixed else controller, extent)


def require_layers(drafter: Drafter, target: Card) -> None:
    """Raises ValueError if the drafter reads a layer that the target does not expose."""
    shown = 0 if target.is_encoder_decoder else target.layers or 0
    for layer in drafter.reads(target):
        if not LAST <= layer < shown:
            raise ValueError(
                f"{type(drafter).__name__} reads the input of layer {layer}, and the target "
                f"{target.name!r} shows {shown} layers and its final features, which are {LAST}"
            )


def _controller(k: KLike) -> Controller:
    if isinstance(k, str):
        if k not in CONTROLLERS:
            raise ValueError(
                f"k must be an integer, {', '.join(CONTROLLERS)} or a Controller, not {k!r:.60}"
            )
        return CONTROLLERS[k]
    controller = k if isinstance(k, Controller) else Fixed(k)
    controller.check()
    if controller.k is None and type(controller).k is None:
        return controller
    return controller.replace(k=integer("k", controller.k, maximum=MAX_K))


def _rule(rule: str | AcceptanceRule) -> AcceptanceRule:
    if isinstance(rule, AcceptanceRule):
        rule.check()
        return rule
    if isinstance(rule, str) and rule in RULES:
        return RULES[rule]
    raise ValueError(f"unknown rule {rule!r:.60}; give {', '.join(RULES)} or an AcceptanceRule")


def _shape(tree: TreeLike) -> Shape | None:
    if tree is None:
        return None
    shape = tree if isinstance(tree, Shape) else Tree.of(tree)
    shape.check()
    return shape
