"""Prompts and their settings, checked on the host before anything runs."""

import dataclasses
from collections.abc import Iterable, Sequence

from specjax import arguments
from specjax.arguments import integer, per_prompt, real
from specjax.prompts import Prompt, encode_all
from specjax_models import Card


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `generate` that describe requests, as the user gave them."""

    k: int | Sequence[int]
    max_new_tokens: int | Sequence[int]
    temperature: float | Sequence[float]
    seed: int | Sequence[int]
    chat: bool


@dataclasses.dataclass(frozen=True)
class Request:
    """One prompt. Its key is `fold_in(key(seed), index)`, and its budget fits the context."""

    tokens: Sequence[int]
    k: int = 0
    max_new_tokens: int = 0
    temperature: float = 0.0
    seed: int = 0
    index: int = 0


def make_requests(
    card: Card, prompts: Prompt | Iterable[Prompt], options: Options
) -> list[Request]:
    encoded = encode_all(card, prompts, chat=options.chat)
    n = len(encoded)
    ks = per_prompt("k", options.k, n, integer, maximum=arguments.MAX_K)
    budgets = per_prompt("max_new_tokens", options.max_new_tokens, n, integer)
    heat = per_prompt(
        "temperature", options.temperature, n, real, maximum=arguments.MAX_TEMPERATURE
    )
    seeds = per_prompt("seed", options.seed, n, integer, maximum=arguments.MAX_SEED)
    own_seeds = arguments.is_list(arguments.plain(options.seed))
    return [
        Request(
            tokens,
            k=ks[i],
            max_new_tokens=min(budgets[i], card.context_length - len(tokens)),
            temperature=heat[i],
            seed=seeds[i],
            index=0 if own_seeds else i,
        )
        for i, tokens in enumerate(encoded)
    ]
