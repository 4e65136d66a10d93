"""This module gives tokens per round with a 95% interval, as the columns tokens, low and high."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.stats

import specjax as sj

RESAMPLES = 2000


def measured(results: Sequence[sj.Result]) -> dict[str, float | None]:
    """Returns the tokens per round of real runs."""
    return ratio([(result.stats.new_tokens, result.stats.rounds) for result in results])


def estimated(estimate: sj.ledger.Estimate, k: int) -> dict[str, float | None]:
    """Returns the tokens per round that an estimate expects with k drafts."""
    texts = zip(estimate.tokens, estimate.chances, strict=True)
    each = (dataclasses.replace(estimate, tokens=[t], chances=[c]).counts(k) for t, c in texts)
    return ratio([(counts.tokens, counts.rounds) for counts in each])


def exactly(tokens: float) -> dict[str, float | None]:
    """Returns the columns for a number that has no interval."""
    return {"tokens": tokens, "low": None, "high": None}


def ratio(texts: Sequence[Sequence[float]]) -> dict[str, float | None]:
    """Returns the sum of the texts' first numbers over that of their second numbers.

    The interval is a seeded percentile bootstrap over the texts.
    """

    def of_sums(above: np.ndarray, below: np.ndarray, axis: int = -1) -> np.ndarray:
        return above.sum(axis) / below.sum(axis)

    # scipy needs two observations, and the same text twice has the same ratio.
    pairs = tuple(np.array([*texts] * (2 if len(texts) == 1 else 1), float).T)
    low, high = scipy.stats.bootstrap(
        pairs, of_sums, paired=True, n_resamples=RESAMPLES, method="percentile", rng=0
    ).confidence_interval
    return {"tokens": float(of_sums(*pairs)), "low": float(low), "high": float(high)}
