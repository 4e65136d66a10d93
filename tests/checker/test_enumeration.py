"""The enumerated distribution equals a product of the toy's rows that is computed here."""

import jax
import numpy as np
import pytest
from flax import struct
from scipy.special import softmax

import specjax as sj
from specjax.checker import enumeration, exact
from specjax.checker.exact import check_exact, in_float64
from specjax.checker.harness import Harness
from specjax.checker.toy import toy_pair
from specjax.decoder.layouts import LAYOUTS
from specjax.decoder.narrowing import cut_block
from specjax.rules import TokenRule
from specjax.sampling.settings import Request
from tests.support.plug_ins import SampledWalk, Siblings

PROMPT, EOS = (0, 2, 1), 3
TARGET, DRAFT = toy_pair(np.random.default_rng(1), 4, PROMPT, 6, zeros=True)


def target_law(budget, text=(), mass=1.0):
    if len(text) == budget or EOS in text:
        return {text: mass}
    rows = enumerate(softmax(TARGET.after(PROMPT + text)))
    return {t: m for v, p in rows if p for t, m in target_law(budget, (*text, v), mass * p).items()}


def harness_for(decoder, cases):
    requests = [Request(PROMPT, k, budget, temperature=1.0) for k, budget in cases]
    return Harness(decoder, sj.step, requests, 512)


SLOW = [pytest.mark.thorough, pytest.mark.long(keep=1)]


@pytest.mark.parametrize(
    ("layout", "width"),
    [
        pytest.param(layout, width, marks=[] if (layout, width) == ("replay_frontier", 2) else SLOW)
        for layout in reversed(LAYOUTS)
        for width in (4, 3, 2, 1)
    ],
)
def test_the_law_is_the_targets_with_stops_inside_the_block(layout, width):
    cases = [(k, budget) for k in range(1, width + 1) for budget in (0, 1, 2, 3, 4, 5)]
    with in_float64():
        decoder = sj.Decoder(TARGET, draft=DRAFT, k=width, layout=layout)
        found = enumeration.enumerate_laws(harness_for(decoder, cases))
    for (_, budget), law in zip(cases, found.laws, strict=True):
        expected = target_law(budget)
        assert sum(abs(law.get(t, 0) - expected.get(t, 0)) for t in {*law, *expected}) < 1e-12
    assert {len(text) for text in found.laws[-1] if EOS in text} == {1, 2, 3, 4, 5}
    assert max(found.leaks.values()) < 1e-12


@pytest.mark.thorough
def test_a_tree_is_exact_in_the_retained_layout():
    decoder = sj.Decoder(
        TARGET, draft=Siblings(), k=4, rule=SampledWalk(), layout="retained_frontier"
    )
    assert check_exact(harness_for(decoder, [(4, 6)])).status == "passed"


@pytest.mark.thorough
def test_a_fault_at_one_narrow_width_alone_is_found(monkeypatch):
    def skewed(block, width):
        cut = cut_block(block, width)
        return cut.replace(depth=cut.depth + (width == 1))

    monkeypatch.setattr(sj.round, "cut_block", skewed)
    monkeypatch.setattr(exact, "_casts_to_float32", lambda harness: False)
    decoder = sj.Decoder(TARGET, draft=DRAFT, k=sj.controllers.Heuristic(1))
    step = jax.jit(lambda *both: sj.step.__wrapped__(*both))  # which is traced anew
    finding = check_exact(Harness(decoder, step, [Request(PROMPT, 1, 2, temperature=1.0)], 64))
    assert finding.status == "failed" and finding.figures["total_variation"] < 1e-12


class Timid(TokenRule):
    """This rule is wrong by far less than any sample could show."""

    def decide(self, scores, draft, acceptance, terminal):
        return super().decide(
            scores.replace(p=scores.p.at[:, :, 0].add(1e-9)), draft, acceptance, terminal
        )


def test_an_error_of_a_billionth_is_found_and_measured():
    finding = check_exact(harness_for(sj.Decoder(TARGET, draft=DRAFT, k=1, rule=Timid()), [(1, 2)]))
    wrong, p = finding.counterexample, softmax(TARGET.after(PROMPT))[0]
    assert (finding.status, wrong.tokens) == ("failed", (0,))
    assert wrong.expected == pytest.approx(p, abs=1e-15)
    assert wrong.observed - wrong.expected == pytest.approx(1e-9 * p * (1 - p), rel=1e-4)


class Narrow(TokenRule):
    """This rule rounds p to float32. With `scans`, it also raises under 64-bit types."""

    error: float
    scans: bool = struct.field(pytree_node=False)

    def decide(self, scores, draft, acceptance, terminal):
        if self.scans:
            jax.lax.scan(lambda _, row: (row.argmax(), None), np.int32(0), scores.p)
        p = scores.p.at[:, :, 0].add(self.error).astype("float32")
        return super().decide(scores.replace(p=p), draft, acceptance, terminal)


@pytest.mark.parametrize(
    ("scans", "cause"),
    [pytest.param(False, "casts to float32", marks=pytest.mark.thorough), (True, "int64[]")],
)
def test_code_that_is_tied_to_32_bits_is_enumerated_in_them(scans, cause):
    for error, status in (0.0, "passed"), (1e-4, "failed"):
        decoder = sj.Decoder(TARGET, draft=DRAFT, k=1, rule=Narrow(error, scans))
        finding = check_exact(harness_for(decoder, [(1, 3)]))
        assert (finding.status, finding.figures["tolerance"]) == (status, 1e-6)
        assert cause in finding.summary


def test_too_many_outcomes_are_skipped_and_not_passed(monkeypatch):
    monkeypatch.setattr(enumeration, "MAX_OUTCOMES", 10)
    finding = check_exact(harness_for(sj.Decoder(TARGET, draft=DRAFT, k=1, rule=Timid()), [(1, 2)]))
    assert finding.status == "skipped" and "more than 10 outcomes" in finding.summary
