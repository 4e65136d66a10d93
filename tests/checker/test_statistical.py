"""The rates that the report states, against the binomial distribution itself."""

import numpy as np
import pytest
from scipy.stats import binom

from specjax.checker.statistical import POWER, detectable_error, rejects


def chance_of_alarm(n, expected, actual, share):
    counts = np.arange(n + 1)
    alarms = rejects(counts / n, np.full(n + 1, expected, float), n, share)
    return binom.pmf(counts, n, actual)[alarms].sum()


@pytest.mark.parametrize("n", [1, 30, 512, 200_000])
def test_false_alarms_and_misses_are_as_rare_as_stated(n):
    share = 1e-8
    error = detectable_error(n, share)
    for p in 0, 1e-7, 1e-3, 0.1, 0.37, 0.5, 0.99, 1:
        assert chance_of_alarm(n, p, p, share) <= 2 * share * p
        for actual in p - error, p + error:
            if 0 <= actual <= 1 and error < 1:
                assert chance_of_alarm(n, p, actual, share) >= POWER


def test_the_stated_error_is_not_far_above_the_true_one():
    error = detectable_error(200_000, 1e-8)
    assert chance_of_alarm(200_000, 0.5, 0.5 + 0.8 * error, 1e-8) < POWER
