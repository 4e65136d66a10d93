import pytest

from experiments import failure_lab

# What the state check and the enumeration must see. Sampling must see everything.
STATE = {
    *("going-on-after-rejection", "shifted-positions", "duplicated-frontier"),
    *("rejected-kv-committed", "processor-advanced-on-rejected"),
}
NOT_EXACT = {"residual-reuses-uniform": "n/a", "top-50-draft-with-uncut-q": "-"}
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
    assert row.split()[:4] == [name, exact, "caught", state]
    if name == "draws-not-counted":
        assert "Decision.draws must count" in " ".join(" ".join(report).split())


@pytest.mark.thorough
def test_the_labs_own_scaffolding_is_exact(monkeypatch):
    def rewired(decoder, state):
        return failure_lab.verify_with(decoder.target.extend, decoder, state)

    sound = {
        "step": rewired,
        "draft": lambda model: failure_lab.Truncated(model, top=256),
        "processors": [failure_lab.FrequencyPenalty()],
    }
    monkeypatch.setitem(failure_lab.VARIANTS, "sound", sound)
    assert failure_lab.main(["sound"]) == 1
