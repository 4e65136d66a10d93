"""The requests that the toy model is checked on."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from specjax.requests import Request

MAX_TEXTS = 4096  # the enumeration takes outputs as long as keep vocab_size ** length within this
MAX_DRAFTS = 1024  # and as many levels of a sampled tree as have no more fillings than this
_WIDE = 64  # from here on, a longer text is too rare for its count to show anything
_GREEDY_PROMPTS = 8  # each has a single text, so one would cover little


def toy_requests(
    rng: np.random.Generator, vocab_size: int, like: Request, temperatures: Sequence[float]
) -> list[Request]:
    """The first is the main one. The others vary its k, budget, prompt and temperature."""

    def prompt() -> list[int]:  # it repeats itself, so that a drafter that looks back finds a match
        return np.resize(rng.integers(vocab_size - 1, size=5), 13).tolist()

    k = like.k
    usual = dataclasses.replace(like, max_new_tokens=max(5, k + 1) if vocab_size < _WIDE else 3)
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
