"""The ledger, against the article's figures, enumeration and real runs."""

import dataclasses
import doctest
import itertools
import math

import numpy as np
import pytest

import specjax as sj
from specjax import ledger
from specjax.cli import main
from specjax.ledger import Costs, Ledger


def test_expected_costs_are_those_that_the_controller_goes_by(tiny):
    target = tiny(backend="xla")
    one, many = (Costs.expected(target, draft="lookup", k=2, batch_size=n) for n in (1, 4096))
    assert one.verify == pytest.approx([1, 1.47, 1.49]) and one.draft == 0
    assert many.verify == pytest.approx([1, 2, 3])  # arithmetic sets the time
    assert (Ledger([0.9] * 2, one).best_k, Ledger([0.9] * 2, many).best_k) == (2, 0)
    with pytest.raises(ValueError, match="batch_size must be"):
        Costs.expected(target, draft="lookup", batch_size=0)


def test_the_articles_two_profiles():
    front, back = Ledger([0.95, 0.9, 0.6, 0.4]), Ledger([0.4, 0.6, 0.9, 0.95])
    assert (front.committed, back.committed) == pytest.approx((3.5232, 2.0612), abs=1e-12)
    assert front.survival == pytest.approx((1, 0.95, 0.855, 0.513, 0.2052))
    assert front.wasted == pytest.approx(4 - 2.5232)
    assert doctest.testmod(ledger) == (0, 2)


@pytest.mark.parametrize("seed", range(20))
def test_expectations_with_stops_equal_a_sum_over_every_outcome(seed):
    rng = np.random.default_rng(seed)
    k, stop, remaining = int(rng.integers(5)), rng.random(), int(rng.integers(1, 7))
    rates, accepted, committed, lengths = rng.random(k), 0, 0, np.zeros(k + 1)
    for flips in itertools.product([True, False], repeat=2 * k + 1):
        odds = [*rates, *[stop] * (k + 1)]
        chance = math.prod(p if flip else 1 - p for p, flip in zip(odds, flips, strict=True))
        a = [*flips[:k], False].index(False)
        horizon = min(remaining, 1 + [*flips[k:], True].index(True))
        lengths[a] += chance
        accepted += chance * min(a, horizon)
        committed += chance * min(a + 1, horizon)
    found = Ledger(rates, stop_rate=stop, remaining=remaining)
    assert (found.accepted, found.committed) == pytest.approx((accepted, committed))
    assert found.lengths == pytest.approx(lengths)


@pytest.mark.parametrize(("alpha", "c"), [(0.5, 0.01), (0.8, 0.05), (0.9, 0.1), (0.3, 0.4), (1, 0)])
def test_one_rate_and_no_other_cost_give_the_closed_forms(alpha, c):
    found = Ledger([alpha] * 12, Costs(draft=c))
    assert found.speedup == pytest.approx(ledger.speedup(alpha, 12, c))
    assert found.best_k == ledger.best_k(alpha, c, max_k=12)
    assert found.at(1).break_even == pytest.approx(c, abs=1e-9)


def test_every_cost_counts():
    costs = Costs(draft=2, verify=[10, 11, 13], state=1, queue=[0, 1, 2], prefill=[40, 60, 60])
    found = Ledger([0.5, 0.5], costs)
    assert (found.round_time, found.time_per_token) == (20, 20 / 1.75)
    assert found.speedup == pytest.approx(11 * 1.75 / 20) and found.best_k == 1
    assert Ledger([found.break_even] * 2, costs).speedup == pytest.approx(1)
    short = Ledger([0.5, 0.5], costs, stop_rate=0.1)
    assert short.speedup == pytest.approx((11 + 4) / (20 / (1 + 0.45 + 0.2025) + 6))
    assert short.best_k == 0 and "No k pays" in str(short)
    assert Ledger([1.0], Costs(draft=1.5)).break_even is None


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Ledger([0.5, 0, 0.9]), "position 3 is never reached, since position 2"),
        (lambda: Ledger([0, None, 0]), "position 3 is never reached"),
        (lambda: Ledger([0.5, None]), "acceptance at position 2 must be"),
        (lambda: Ledger([1.1]), "from 0 to 1"),
        (lambda: Ledger([math.nan]), "from 0 to 1"),
        (lambda: Ledger(0.8), "must list a rate"),
        (lambda: Ledger([0.5], stop_rate=2), "stop_rate"),
        (lambda: Ledger([0.5]).speedup, "has no costs"),
        (lambda: Ledger([0.5]).at(2), "from 0 to 1"),
        (lambda: Ledger([0.5, 0.5], Costs(verify=[1, 1])), "k = 2 needs 3"),
        (lambda: Ledger.of([]), "results of `generate`"),
        (lambda: Costs(state=-0.1), "the state cost must be"),
        (lambda: Costs(queue=[0, -1]), "the queue cost must be"),
        (lambda: Costs(draft=math.inf), "the draft cost must be"),
        (lambda: Costs(verify=[0, 1]), "never free"),
    ],
)
def test_what_cannot_be_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.thorough
@pytest.mark.filterwarnings("error:these rounds")
def test_a_run_gives_its_rates_by_policy_and_prefix(table):
    """At temperature 1 the overlap is 0.7. Greedy, the two never agree."""
    target, draft = (
        table(p, max_position_embeddings=128) for p in ([0.3, 0.55, 0.15], [0.6, 0.3, 0.1])
    )
    heat = [1.0] * 40 + [0.0]
    options = {"k": 3, "temperature": heat, "max_new_tokens": 99, "batch_size": 41}
    results = sj.generate(target, [[0]] * 41, draft=draft, **options)
    sampled, mixed = Ledger.of(results[:40]), Ledger.of(results)
    rounds = sum(result.stats.rounds for result in results[:40])
    assert sampled.acceptance == pytest.approx([0.7] * 3, abs=0.05)
    assert (sampled.counts.rounds, sampled.counts.tokens) == (rounds, 40 * 99)
    assert sampled.committed == pytest.approx(40 * 99 / rounds, rel=0.01)
    one = results[0]
    assert list(Ledger.of([one]).acceptance) == one.stats.acceptance_by_position
    assert mixed.by_policy["greedy"].acceptance == (0, None, None)
    assert mixed.by_policy["temperature=1"] == sampled.counts
    assert Ledger.of(results[40:]).by_prefix["64-127"].rounds == 99 - 63
    assert all(word in str(mixed) for word in ("###", "greedy", "0-63"))
    for share in 0.5, 2:  # as a controller drafts, and as a tree does
        stats = dataclasses.replace(one.stats, proposed=share * one.stats.proposed)
        with pytest.warns(UserWarning, match="not all chains of 3 drafts"):
            Ledger.of([dataclasses.replace(one, stats=stats)])


@pytest.mark.thorough
def test_costs_come_from_a_profile_or_are_measured(tiny):
    target, draft = tiny(), tiny(noise=0.1)
    plain, results = (
        sj.generate(target, ["ab"], draft=draft, k=k, max_new_tokens=9, profile=True)
        for k in (0, 2)
    )
    stats, costs = results[0].stats, Costs.of(results, plain)
    assert costs.draft[2] == stats.profile.draft / stats.rounds
    assert costs.verify[0] == plain[0].stats.profile.verify / 9
    with pytest.raises(ValueError, match="with drafts"):
        Costs.of(plain, results)
    measured = ledger.measure_costs(target, ["ab", "c"], draft=draft, k=2, repeats=1)
    assert len(measured.verify) == len(measured.draft) == 3 and min(measured.prefill) > 0
    assert Ledger.of(results, measured).speedup > 0


def test_the_command_takes_numbers(capsys):
    assert main(["ledger", "--acceptance", ".95, .9, .6, .4", "--draft-cost", "0.2"]) == 0
    assert "commits 3.5232 tokens" in (out := capsys.readouterr().out) and "best k is 3" in out
    assert main(["ledger", "--acceptance", "0.8", "--k", "5"]) == 0
    assert "commits 3.6893 tokens" in capsys.readouterr().out
    for flags, cause in [
        (["--acceptance", "0.5", "--state-cost", "-1"], "the state cost must be"),
        (["--acceptance", "0,0.5"], "never reached"),
        (["--acceptance", "high"], "takes numbers"),
        ([], "give either"),
    ]:
        assert main(["ledger", *flags]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.filterwarnings("default:leaving out")
def test_the_command_predicts_from_models(folder, capsys):
    flags = ["--k", "1", "--limit", "3", "--max-new-tokens", "6", "--no-chat"]
    (prompts := folder("llama").parent / "two.txt").write_text(f"ab\ncd\n{'e' * 700}\n")
    models = [
        "--target",
        str(folder("llama")),
        "--draft",
        str(folder("llama")),
        "--dtype",
        "float32",
    ]
    assert main(["ledger", *models, *flags, "--prompts", str(prompts)]) == 0
    out, err = capsys.readouterr()
    assert "Alpha is 1.000" in out and "leaving out 1 of 3 prompts" in err
