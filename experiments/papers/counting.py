"""Tokens per round from real runs, where nothing is timed."""

import dataclasses
from collections.abc import Sequence

import numpy as np

import specjax as sj
from specjax.benchmark.summary import ratio


def tokens_per_round(results: Sequence[sj.Result]) -> dict[str, float | None]:
    return _per_round([(result.stats.new_tokens, result.stats.rounds) for result in results])


def estimated(estimate: sj.ledger.Estimate, k: int) -> dict[str, float | None]:
    texts = zip(estimate.tokens, estimate.chances, strict=True)
    each = (dataclasses.replace(estimate, tokens=[t], chances=[c]).counts(k) for t, c in texts)
    return _per_round([(counts.tokens, counts.rounds) for counts in each])


def exactly(tokens: float) -> dict[str, float | None]:
    return {"tokens": tokens, "low": None, "high": None}


def _per_round(texts: Sequence[tuple[float, float]]) -> dict[str, float | None]:
    """From each text's tokens and rounds, with a 95% bootstrap interval over the texts."""
    found = ratio(*np.array(texts, float).T[:, :, None])
    return {"tokens": found.value, "low": found.low, "high": found.high}
