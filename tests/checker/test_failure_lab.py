"""Each wrong decoder of the failure lab is caught, by a run of just the trial that finds it."""

import functools

import pytest

import specjax as sj
from experiments import failure_lab
from tests.support.lab_results import expected_marks
from tests.support.trials import VARIED, main_toy_only, only_trials

# The main toy catches all the other variants.
TRIALS = {
    "top-50-draft-with-uncut-q": only_trials("256-token toy"),
    "draft-with-temperature-only": only_trials(VARIED),
    "draft-wrong-on-a-long-text": only_trials(VARIED),
    "shortlist-draft": only_trials("8192-token toy"),
    "shortlist-draft-on-a-target": only_trials(),
}
# The exact check catches all the others, and needs no samples.
SAMPLES = {"residual-reuses-uniform": 50_000, "top-50-draft-with-uncut-q": 20_000}
QUICK = {"rejected-kv-committed"}


@pytest.mark.parametrize(
    "name",
    [
        n if n in QUICK else pytest.param(n, marks=pytest.mark.thorough)
        for n in failure_lab.VARIANTS
    ],
)
def test_each_variant_is_caught(name):
    with TRIALS.get(name) or main_toy_only():
        report = failure_lab.examine(name, samples=SAMPLES.get(name, 500))
    expected = {check for check, mark in expected_marks(name).items() if mark == "caught"}
    caught = {finding.check for finding in report.failures}
    if name not in SAMPLES:  # too few samples for the statistical check to be sure of it
        caught, expected = caught - {"statistical"}, expected - {"statistical"}
    assert caught and caught == expected, str(report)
    if name == "draws-not-counted":
        assert "Decision.draws must count" in report.failures[0].summary


@pytest.mark.thorough
def test_the_labs_own_scaffolding_is_exact(monkeypatch):
    def rewired(decoder, state):
        return failure_lab.verify_with(decoder.target.extend, decoder, state)

    sound = {
        "step": rewired,
        "draft": lambda model: failure_lab.Truncated(model, top=8192),
        "processors": [failure_lab.FrequencyPenalty()],
    }
    monkeypatch.setitem(failure_lab.VARIANTS, "sound", sound)
    monkeypatch.setattr(sj, "check", functools.partial(sj.check, samples=4000))
    assert failure_lab.main(["sound"]) == 1


@pytest.mark.thorough
def test_the_drafter_behind_the_wrong_ones_passes_on_the_toys_and_a_target():
    options = {"k": 2, "layout": "retained_frontier", "samples": 4000, "vocab_size": 3}
    report = sj.check(failure_lab.Follower, target=failure_lab.small_target(), **options)
    assert str(report).endswith("\nPASSED")
    assert [f.check for f in report.findings].count("proposal") == 2
