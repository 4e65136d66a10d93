"""The requests that the checks run on."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax.sampling.settings import Request

MAX_TEXTS = 4096  # the enumeration takes outputs as long as keep vocab_size ** length within this
MAX_DRAFTS = 1024  # and as many levels of a sampled tree as have no more fillings than this
LONG = 1100  # tokens in a long prompt: more than a window or a table of 1,024 holds
SHORT_BUDGET = 3
_WIDE = 64  # from here on, a longer text is too rare for its count to show anything
_GREEDY_PROMPTS = 8  # each has a single text, so one would cover little
_TOY_SETTINGS = {
    "top_p": 0.8,
    "min_p": 0.3,
    "repetition_penalty": 1.3,
    "presence_penalty": 0.4,
    "frequency_penalty": 0.3,
    "draft_temperature": 1.2,
}


def toy_requests(
    rng: np.random.Generator, vocab_size: int, like: Request, temperatures: Sequence[float]
) -> list[Request]:
    """The first is the main one. The others vary its k, budget, prompt and temperature."""

    def prompt() -> list[int]:  # it repeats itself, so that a drafter that looks back finds a match
        return np.resize(rng.integers(vocab_size - 1, size=5), 13).tolist()

    k = like.k
    usual = dataclasses.replace(
        like, max_new_tokens=max(5, k + 1) if vocab_size < _WIDE else SHORT_BUDGET
    )
    main = dataclasses.replace(usual, tokens=prompt(), temperature=temperatures[0])
    requests = [main, dataclasses.replace(main, tokens=main.tokens[:1])]
    requests += [dataclasses.replace(main, k=fewer) for fewer in range(1, min(k, 5))]
    requests += [dataclasses.replace(main, max_new_tokens=budget) for budget in (1, 2, 3)]
    for index, temperature in enumerate(temperatures):
        count = _GREEDY_PROMPTS if temperature == 0 else min(index, 1)
        requests += [
            dataclasses.replace(usual, tokens=prompt(), temperature=temperature)
            for _ in range(count)
        ]
    return requests


def varied_toy_requests(
    main: Request, long: Request, vocab_size: int, temperatures: Sequence[float]
) -> list[Request]:
    """Returns the main request under each setting that it leaves off, and under all of them.

    The long one follows at each temperature, with those settings and without.
    """
    settings = _unset(main, top_k=vocab_size // 2, **_TOY_SETTINGS)
    main = dataclasses.replace(main, temperature=sampled(temperatures)[0])
    requests = [dataclasses.replace(main, **{name: value}) for name, value in settings.items()]
    requests += [dataclasses.replace(main, **settings)]
    for temperature in temperatures:
        heated = dataclasses.replace(long, temperature=temperature)
        requests += [heated, dataclasses.replace(heated, **settings)]
    return [dataclasses.replace(request, max_new_tokens=SHORT_BUDGET) for request in requests]


def with_usual_settings(request: Request) -> Request:
    """Returns the request with a common top-k, top-p and penalty, where it has none of its own."""
    return dataclasses.replace(
        request, **_unset(request, top_k=50, top_p=0.9, repetition_penalty=1.3)
    )


def lengthened(
    request: Request, length: int, rng: np.random.Generator, *, shuffled: bool
) -> Request:
    """Returns the request with more of its own tokens in front, up to a prompt of `length`.

    Unless they are `shuffled`, they repeat the prompt, and so add hardly any new n-gram.
    """
    tokens, more = list(request.tokens), max(0, length - len(request.tokens))
    front = rng.choice(tokens, more) if shuffled else np.resize(tokens[::-1], more)[::-1]
    return dataclasses.replace(request, tokens=[*front.tolist(), *tokens])


def sampled(temperatures: Sequence[float]) -> list[float]:
    """Returns the temperatures above 0, or 0 if there is no other."""
    return [temperature for temperature in temperatures if temperature > 0] or [0.0]


def _unset(request: Request, **settings: float) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if getattr(request, name) is None}


def enumerable(requests: Sequence[Request], vocab_size: int, depth: int) -> list[Request]:
    """The same requests cut to a size that can be enumerated, or none if no draft would fit."""
    horizon = min(6, int(math.log(MAX_TEXTS + 0.5, vocab_size)))
    return [
        dataclasses.replace(
            r, k=min(r.k, depth, horizon - 1), max_new_tokens=min(r.max_new_tokens, horizon)
        )
        for r in requests
        if horizon > 1 and depth
    ]
