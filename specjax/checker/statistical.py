"""The statistical check: seeded samples from the real streams, against the target's law.

The count of each beginning is binomial, and Chernoff's bound gives its tail at any sample size.
A beginning's share of the false-alarm rate is in proportion to its probability. Those of one length
add up to at most 1, so the union bound holds over all of them, whichever were observed.
"""

import collections
import math

import numpy as np
from jaxtyping import Float

from specjax.checker.harness import Harness
from specjax.checker.reference import Reference, smallest
from specjax.checker.report import Finding

FALSE_ALARM = 1e-6
POWER = 0.99
_OTHERS = 64  # the first request gets the samples, and each other one this fraction as many


def check_statistical(
    harness: Harness, samples: int, rng: np.random.Generator, *, evenly: bool = False
) -> Finding:
    """Tests so many texts of the first request, and `evenly` as many of each other one."""
    others = samples if evenly else math.ceil(samples / _OTHERS)
    sizes = [samples] + [others] * (len(harness.requests) - 1)
    order = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))  # so that neighbours differ
    counts = [collections.Counter[tuple[int, ...]]() for _ in sizes]
    proposed = accepted = 0
    for requests in np.split(order, range(harness.batch, len(order), harness.batch)):
        state = harness.finish(harness.rows(requests, rng))
        for request, output in zip(requests.tolist(), state.output(), strict=False):
            counts[request][tuple(output)] += 1
        proposed += int(np.asarray(state.tally.proposed)[: len(requests)].sum())
        accepted += int(np.asarray(state.tally.accepted)[: len(requests)].sum())

    budgets = [request.max_new_tokens for request in harness.requests]
    share = FALSE_ALARM / (2 * sum(budgets))  # for each tail, request and length
    wrong = []
    for request, count, n in zip(harness.requests, counts, sizes, strict=True):
        law = {tokens: times / n for tokens, times in count.items()}
        events = Reference(harness.decoder, request, max(budgets)).events(law, floor=1 / n)
        observed, expected = np.array([(e.observed, e.expected) for e in events]).reshape(-1, 2).T
        wrong += [events[i] for i in np.flatnonzero(rejects(observed, expected, n, share))]

    detectable = detectable_error(samples, share)
    each = f" for each of {len(sizes)} requests" if evenly else ""
    summary = (
        f"{samples:,} texts of up to {budgets[0]} tokens{each}; false-alarm rate at most "
        f"{FALSE_ALARM:.0e}; an error of {detectable:.2g} in the probability of any sequence is "
        f"detected {POWER:.0%} of the time"
    )
    if not proposed:
        summary = "nothing was drafted, so nothing was checked; try a target and prompts that draft"
    elif not accepted:
        summary += ". No draft was ever accepted, so only rejection was checked"
    figures = {"samples": samples, "false_alarm_rate": FALSE_ALARM, "detectable_error": detectable}
    return harness.finding(
        "statistical",
        proposed > 0 and not wrong,
        summary,
        figures=figures | {"proposed": proposed, "accepted": accepted},
        counterexample=smallest(wrong),
    )


def rejects(
    observed: Float[np.ndarray, " events"],
    expected: Float[np.ndarray, " events"],
    n: int,
    share: float,
) -> np.ndarray:
    """Whether each frequency lies in a tail of at most `share` times its probability."""
    observed, expected = np.clip(observed, 0, 1), np.clip(expected, 0, 1 - 1e-15)
    with np.errstate(divide="ignore", invalid="ignore"):
        sides = (observed, expected), (1 - observed, 1 - expected)
        divergence = sum(np.where(a > 0, a * np.log(a / b), 0) for a, b in sides)
        return (n * divergence >= -np.log(share * expected)) & (observed != expected)


def detectable_error(n: int, share: float) -> float:
    """The widest gap that `rejects` lets pass, and what Hoeffding's bound adds for `POWER`."""
    expected = np.concatenate([np.geomspace(1e-9, 0.01, 100), np.linspace(0.01, 1, 100)])
    widest = 0.0
    for end in 0.0, 1.0:
        passing, failing = expected, np.full_like(expected, end)
        for _ in range(30):
            middle = (passing + failing) / 2
            fails = rejects(middle, expected, n, share)
            passing, failing = np.where(fails, passing, middle), np.where(fails, middle, failing)
        widest = max(widest, float(abs(failing - expected).max()))
    return min(1.0, widest + math.sqrt(-math.log(1 - POWER) / (2 * n)))
