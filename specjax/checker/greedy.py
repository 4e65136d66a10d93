"""This module holds the greedy check, which compares a target's tokens with and without drafts."""

import dataclasses

import numpy as np

from specjax.checker.harness import Harness
from specjax.checker.invariants import is_narrow
from specjax.checker.reference import Reference
from specjax.checker.report import Finding
from specjax.decoder.decoder import Decoder
from specjax.round import step
from specjax.sampling.settings import Request


def check_greedy(harness: Harness, rng: np.random.Generator) -> Finding:
    """Tests whether greedy decoding gives the same tokens with speculation as without it.

    A difference passes if it begins at a near-tie of two logits, which rounding can explain. The
    harness must have one row for each request, and the requests must have temperature 0.
    """
    decoder, rows = harness.decoder, np.arange(len(harness.requests))
    alone = Decoder(decoder.target, processors=decoder.processors)
    baseline = dataclasses.replace(harness, decoder=alone, step=step)
    without, speculative = (each.finish(each.batch_of(rows, rng)) for each in (baseline, harness))
    without.raise_on_fault()

    differences = [
        _first_difference(decoder, request, number, found, plain)
        for number, (request, found, plain) in enumerate(
            zip(harness.requests, speculative.output(), without.output(), strict=True), start=1
        )
        if found != plain
    ]
    tokens, accepted = sum(map(len, speculative.output())), int(np.sum(speculative.tally.accepted))
    same = f"the same {tokens} tokens as without speculation, {accepted} of them drafts"
    faults = sum(not near_tie for near_tie, _ in differences)
    return harness.finding(
        "greedy",
        faults == 0,
        ". ".join(text for _, text in differences) or same,
        figures={"tokens": tokens, "near_ties": len(differences) - faults, "faults": faults},
    )


def _first_difference(
    decoder: Decoder, request: Request, number: int, found: list[int], plain: list[int]
) -> tuple[bool, str]:
    """Returns whether two outputs first differ at a near-tie, and a description of the place.

    `number` is the prompt's number in the report, counted from 1.
    """
    pairs = enumerate(zip(found, plain, strict=False))
    if (at := next((i for i, (a, b) in pairs if a != b), None)) is None:
        return False, f"prompt {number} ends after {len(found)} tokens, not {len(plain)}: a fault"

    (logits,) = Reference(decoder, request, request.max_new_tokens).logits([tuple(plain[:at])])
    second, best = np.sort(logits)[-2:]
    gap = best - logits[found[at]] if 0 <= found[at] < len(logits) else np.inf
    # A block of tokens sums in another order than a single token does. That moves a logit by a few
    # units in the last place of the operands' dtype.
    tolerance = max(1.0, abs(best)) * (2**-6 if is_narrow(decoder.target) else 2**-15)
    near_tie = bool(gap <= tolerance)
    return near_tie, (
        f"prompt {number} differs at position {at} of the output: token {found[at]}, not "
        f"{plain[at]}. The top-two margin is {best - second:.3g} and this token is {gap:.3g} "
        f"below the top, where rounding explains {tolerance:.2g}: "
        f"{'a floating-point near-tie' if near_tie else 'a fault'}"
    )
