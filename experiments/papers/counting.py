"""Tokens per round from real runs, where nothing is timed."""

from collections.abc import Sequence

import numpy as np

import specjax as sj
from specjax.benchmark.summary import ratio


def tokens_per_round(results: Sequence[sj.Result]) -> dict[str, float | None]:
    """With a 95% bootstrap interval over the texts."""
    counts = np.array([[[r.stats.new_tokens], [r.stats.rounds]] for r in results], float)
    found = ratio(counts[:, 0], counts[:, 1])
    return {"tokens": found.value, "low": found.low, "high": found.high}


def exactly(tokens: float) -> dict[str, float | None]:
    return {"tokens": tokens, "low": None, "high": None}
