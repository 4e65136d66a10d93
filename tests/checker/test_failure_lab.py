import pytest

import specjax as sj
from experiments import failure_lab

pytestmark = pytest.mark.optimised

# Which checks must see which variants. The exact and the statistical one see all the others.
STATE = {
    *("going-on-after-rejection", "shifted-positions", "duplicated-frontier"),
    *("rejected-kv-committed", "processor-advanced-on-rejected"),
}
NOT_EXACT = {"residual-reuses-uniform": "n/a", "top-50-draft-with-uncut-q": "-"}
TOO_SLIGHT = {"draft-wrong-on-a-long-text"}  # for the few samples of its trial
PROPOSAL = {"shortlist-draft", "shortlist-draft-on-a-target"}
QUICK = {"rejected-kv-committed"}


@pytest.mark.parametrize(
    "name",
    [
        n if n in QUICK else pytest.param(n, marks=pytest.mark.thorough)
        for n in failure_lab.VARIANTS
    ],
)
def test_each_variant_is_caught(name, capsys):
    assert failure_lab.main([name, "--reports"]) == 0
    _, row, *report = capsys.readouterr().out.splitlines()
    exact, state = NOT_EXACT.get(name, "caught"), "caught" if name in STATE else "-"
    sampled = "-" if name in TOO_SLIGHT else "caught"
    marks = ["-", "-", "caught"] if name in PROPOSAL else [exact, sampled, "n/a"]
    assert row.split()[:5] == [name, *marks, state]
    if name == "draws-not-counted":
        assert "Decision.draws must count" in " ".join(" ".join(report).split())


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
    assert failure_lab.main(["sound"]) == 1


@pytest.mark.thorough
def test_the_drafter_behind_the_wrong_ones_passes_on_the_toys_and_a_target():
    options = {"k": 2, "layout": "retained_frontier", "samples": 4000, "vocab_size": 3}
    report = sj.check(failure_lab.Follower, target=failure_lab.small_target(), **options)
    assert str(report).endswith("\nPASSED")
    assert [f.check for f in report.findings].count("proposal") == 2
