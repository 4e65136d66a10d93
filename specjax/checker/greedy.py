"""The greedy check: a real target's tokens with speculation, against those without."""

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
    """The harness has one row for each request, at temperature 0."""
    decoder, rows = harness.decoder, np.arange(len(harness.requests))
    alone = Decoder(decoder.target, processors=decoder.processors)
    plain = dataclasses.replace(harness, decoder=alone, step=step)
    expected, found = (each.finish(each.rows(rows, rng)) for each in (plain, harness))
    expected.raise_on_fault()

    differences = [
        _difference(decoder, request, number, ours, theirs)
        for number, (request, ours, theirs) in enumerate(
            zip(harness.requests, found.output(), expected.output(), strict=True), start=1
        )
        if ours != theirs
    ]
    tokens, accepted = sum(map(len, found.output())), int(np.sum(found.tally.accepted))
    same = f"the same {tokens} tokens as without speculation, {accepted} of them drafts"
    faults = sum(not near_tie for near_tie, _ in differences)
    return harness.finding(
        "greedy",
        faults == 0,
        ". ".join(text for _, text in differences) or same,
        figures={"tokens": tokens, "near_ties": len(differences) - faults, "faults": faults},
    )


def _difference(
    decoder: Decoder, request: Request, number: int, ours: list[int], theirs: list[int]
) -> tuple[bool, str]:
    """Whether the first difference is a near-tie, and its description."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    if (at := next((i for i, (a, b) in pairs if a != b), None)) is None:
        return False, f"prompt {number} ends after {len(ours)} tokens, not {len(theirs)}: a fault"

    (logits,) = Reference(decoder, request, request.max_new_tokens).logits([tuple(theirs[:at])])
    second, best = np.sort(logits)[-2:]
    gap = best - logits[ours[at]] if 0 <= ours[at] < len(logits) else np.inf
    # Sums round differently in a block, by a few units in the last place of the operands' type.
    tolerance = max(1.0, abs(best)) * (2**-6 if is_narrow(decoder.target) else 2**-15)
    near_tie = bool(gap <= tolerance)
    return near_tie, (
        f"prompt {number} differs at position {at} of the output: token {ours[at]}, not "
        f"{theirs[at]}. The top-two margin is {best - second:.3g} and this token is {gap:.3g} "
        f"below the top, where rounding explains {tolerance:.2g}: "
        f"{'a floating-point near-tie' if near_tie else 'a fault'}"
    )
