"""One pass along the target's text, against real runs at each k."""

import itertools
import math

import numpy as np
import pytest

import specjax as sj
from specjax.ledger import Estimate, estimate

KS = range(1, 7)
P = [[0.1, 0.6, 0.3], [0.5, 0.1, 0.4], [0.8, 0.2, 0.0]]
Q = [[0.1, 0.6, 0.3], [0.0, 0.5, 0.5], [0.3, 0.3, 0.4]]


def rounds_at_each_k(target, prompts, **options):
    ks = [k for k in KS for _ in prompts]
    results = sj.generate(target, prompts * len(KS), k=ks, **{"batch_size": len(ks)} | options)
    return {k: results[i * len(prompts) :][: len(prompts)] for i, k in enumerate(KS)}


@pytest.mark.parametrize("k", range(5))
def test_the_expected_rounds_equal_a_sum_over_every_outcome(k):
    chances, expected = np.random.default_rng(k).random(7), np.zeros((2, k + 1))
    for kept in itertools.product([True, False], repeat=7):
        chance = math.prod(p if flip else 1 - p for p, flip in zip(chances, kept, strict=True))
        at = 0
        while at < 7:
            accepted = [*kept[at : at + k], False].index(False)
            expected[int(at + accepted == 7), accepted] += chance
            at += accepted + 1
    counts = Estimate(tokens=[[0] * 7], chances=[chances], exact=True).counts(k)
    assert np.array([counts.closed, counts.cut]) == pytest.approx(expected)


@pytest.mark.thorough
def test_greedy_rounds_are_those_of_real_runs(tiny):
    target, prompts = tiny(), ["one", "two, three", "four"]
    options = {"draft": tiny(noise=0.1), "max_new_tokens": 30}
    found = estimate(target, prompts, **options)
    assert found.exact and 0.2 < found.alpha < 0.9
    for k, results in rounds_at_each_k(target, prompts, **options).items():
        assert found.tokens == [result.tokens for result in results]
        assert found.counts(k) == sj.ledger.Ledger.of(results).counts


@pytest.mark.thorough
def test_sampled_rounds_are_those_of_real_runs_on_average(table):
    """Acceptance depends on the last token here, so that no one rate would do."""
    target, prompts = table(P), [[0]] * 300
    options = {"temperature": 1.0, "max_new_tokens": 24, "batch_size": 300, "draft": table(Q)}
    found = estimate(target, prompts, **options)
    assert found.tokens == [r.tokens for r in sj.generate(target, prompts, **options | {"k": 0})]
    before = np.array([[0, *tokens[:-1]] for tokens in found.tokens])
    overlap = np.minimum(P, Q).sum(axis=1)
    assert found.alpha == pytest.approx(overlap[before].mean(), abs=0.01)
    for k, results in rounds_at_each_k(target, prompts, seed=1, **options).items():
        real = 24 * len(results) / sum(result.stats.rounds for result in results)
        assert found.tokens_per_round(k) == pytest.approx(real, rel=0.03)


@pytest.mark.thorough
def test_a_drafter_that_depends_on_the_rounds_start_is_not_called_exact(tiny):
    options = {"draft": "lookup", "max_new_tokens": 40}
    found = estimate(tiny(), "abab", **options)
    (real,) = sj.generate(tiny(), "abab", k=1, **options)
    assert not found.exact and found.counts(1).rounds == real.stats.rounds < 40


def test_an_estimate_needs_a_chain(tiny):
    for draft in None, "lookahead":
        with pytest.raises(ValueError, match="makes chains"):
            estimate(tiny(), "a", draft=draft)
