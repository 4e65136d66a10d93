"""Tokens per round from real runs, where nothing is timed."""

import dataclasses
from collections.abc import Sequence

import numpy as np

import specjax as sj

RESAMPLES = 2000


def tokens_per_round(results: Sequence[sj.Result]) -> dict[str, float | None]:
    return ratio([(result.stats.new_tokens, result.stats.rounds) for result in results])


def estimated(estimate: sj.ledger.Estimate, k: int) -> dict[str, float | None]:
    texts = zip(estimate.tokens, estimate.chances, strict=True)
    each = (dataclasses.replace(estimate, tokens=[t], chances=[c]).counts(k) for t, c in texts)
    return ratio([(counts.tokens, counts.rounds) for counts in each])


def exactly(tokens: float) -> dict[str, float | None]:
    return {"tokens": tokens, "low": None, "high": None}


def ratio(texts: Sequence[Sequence[float]]) -> dict[str, float | None]:
    """The texts' first numbers over their second, in sum, with a 95% bootstrap interval."""
    pairs = np.array(texts, float)
    sums = np.random.default_rng(0).choice(pairs, (RESAMPLES, len(pairs))).sum(axis=1)
    low, high = np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975])
    return {"tokens": pairs[:, 0].sum() / pairs[:, 1].sum(), "low": low, "high": high}
