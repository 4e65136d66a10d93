"""From what users give as `draft` to a drafter."""

import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from specjax.drafters.base import Drafter, NoDrafter
from specjax.drafters.cross_tokenizer import CrossTokenizer, check_decoders
from specjax.drafters.early_exit import EarlyExit
from specjax.drafters.first_of import FirstOf
from specjax.drafters.lookahead import Lookahead
from specjax.drafters.lookup import Lookup
from specjax.drafters.model import ModelDrafter, check_token_mapping
from specjax.drafters.suffix import Suffix
from specjax.support.validation import is_list
from specjax_models import Card, Model

_One: TypeAlias = Model | Drafter | str
DraftLike: TypeAlias = _One | Sequence[_One] | None

_NAMED: dict[str, Callable[[], Drafter]] = {
    "lookup": Lookup,
    "suffix": Suffix,
    "lookahead": Lookahead,
}
NAMES = (*_NAMED, "early-exit:N")


def as_drafter(draft: DraftLike, target: Card) -> Drafter:
    if draft is None:
        return NoDrafter()
    if isinstance(draft, Drafter):
        return draft
    if isinstance(draft, Model):
        return kind_for(target, draft.card)(draft)
    if isinstance(draft, str):
        return _named(draft)
    if is_list(draft) and draft:
        drafters = tuple(as_drafter(each, target) for each in draft)
        return FirstOf(drafters) if len(drafters) > 1 else drafters[0]
    raise TypeError(
        "draft must be a model from specjax.load, a Drafter, a name or a list of those, "
        f"not {draft!r:.60}"
    )


def kind_for(target: Card, draft: Card) -> type[ModelDrafter] | type[CrossTokenizer]:
    """The drafter that serves a pair of models. It raises if none does."""
    if target.tokenizer.agrees_with(draft.tokenizer):
        check_token_mapping(target, draft)
        return ModelDrafter
    check_decoders(target, draft)
    return CrossTokenizer


def is_name(text: str) -> bool:
    """Whether `text` is meant as one of `NAMES`."""
    return text in _NAMED or text.partition(":")[0] == "early-exit"


def _named(name: str) -> Drafter:
    if name in _NAMED:
        return _NAMED[name]()
    if found := re.fullmatch(r"early-exit:([0-9]{1,9})", name):
        return EarlyExit(int(found[1]))
    raise ValueError(
        f"unknown draft {name!r:.60}; give {', '.join(NAMES)}, or a model from specjax.load"
    )
