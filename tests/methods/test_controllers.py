"""The closed forms, and the draft lengths that the controllers choose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax import ledger
from specjax.controllers import Confidence, CostAware, Heuristic, Price
from tests.methods.one_round import constant

ALPHAS = [0.5, 0.6, 0.7, 0.8, 0.9]


def test_the_ledger_gives_leviathans_table_and_figure():
    alpha, k = [0.6, 0.7, 0.8, 0.8, 0.9, 0.9], [2, 3, 2, 5, 2, 10]
    assert ledger.speedup(alpha, k, 0).round(2).tolist() == [1.96, 2.53, 2.44, 3.69, 2.71, 6.86]
    assert ledger.operations(alpha, k, 0).round(2).tolist() == [1.53, 1.58, 1.23, 1.63, 1.11, 1.6]
    expected = [[5, 7, 9, 14, 24], [4, 6, 8, 11, 19], [3, 4, 6, 8, 13], [2, 3, 4, 6, 10]]
    costs = [[0.01], [0.02], [0.05], [0.1]]
    assert ledger.best_k(ALPHAS, costs).tolist() == expected
    assert jax.jit(ledger.best_k)(jnp.array(ALPHAS), jnp.array(costs)).tolist() == expected


def test_the_ledger_agrees_with_plain_sums():
    rng = np.random.default_rng(0)
    for alpha, c in [*rng.random((50, 2)) ** [1, 3], (0, 0.1), (1, 0.1), (1 - 1e-13, 0.1), (1, 2)]:
        tokens = np.cumsum(alpha ** np.arange(41.0))
        assert ledger.expected_tokens(alpha, np.arange(41)) == pytest.approx(tokens, rel=1e-12)
        assert ledger.best_k(alpha, c, max_k=40) == (tokens / (1 + c * np.arange(41))).argmax()


def test_numbers_give_numbers():
    found = ledger.expected_tokens(0.5, np.inf), ledger.speedup(1, 3, 0), ledger.best_k(0.3, 0.3)
    assert found == (2.0, 4.0, 0) and list(map(type, found)) == [float, float, int]
    assert ledger.best_k(0.01, 0) == 256 and ledger.best_k(0, 0) == 0


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((1.5, 4, 0), "alpha"),
        ((np.nan, 4, 0), "alpha"),
        ((0.5, [1, -1], 0), "k"),
        ((0.5, 4, "x"), "c"),
    ],
)
def test_a_bad_figure_is_named(arguments, name):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        ledger.speedup(*arguments)


class RightBetween(sj.Drafter):
    """The target always says 0."""

    start: int
    end: int

    def propose(self, state, context, stream):
        position = context.length[:, None] + jnp.arange(context.k)[None, :]
        wrong = (position < self.start) | (position >= self.end)
        return sj.Draft(wrong.astype("int32"), context.limit), state


def lengths(draft, k, budget=60):
    target = constant([0.7, 0.3])
    target = target.replace(card=sj.checker.toy.toy_card(3, 256))
    (result,) = sj.generate(target, [0], draft=draft, k=k, max_new_tokens=budget)
    assert result.tokens == [0] * budget
    return [len(round_.drafts) for round_ in result.trace]


def test_the_heuristic_adds_two_or_takes_one():
    found = lengths(RightBetween(5, 38), Heuristic(9, start=3))
    assert found[:12] == [3, 2, 1, 1, 1, 3, 5, 7, 9, 9, 8, 7]


@pytest.mark.parametrize(("threshold", "expected"), [(0.65, 5), (0.75, 1)])
def test_a_greedy_drafts_confidence_is_its_probability_before_the_argmax(threshold, expected):
    draft = constant([0.7, 0.3])
    assert lengths(draft, Confidence(5, threshold=threshold))[0] == expected


def test_the_cost_aware_controller_gives_up_tries_again_and_recovers():
    controller = CostAware(draft_cost=0.15, row_cost=0.05, patience=10)
    found = lengths(RightBetween(60, 999), controller, budget=200)
    assert found[0] == ledger.best_k(0.7, 0.2)
    tries = np.flatnonzero(found[:59])
    assert np.diff(tries[tries > 12]).tolist() == [11] * 3
    assert found[-4:-1] == [8, 8, 8]


def test_default_prices_come_from_the_weights_and_the_shape(tiny):
    def price(draft, **tree):
        return Price.of(sj.Decoder(tiny(), draft=draft, **tree).drafter, tiny(), 3)

    assert [price(draft).draft for draft in (tiny(), "lookup", "early-exit:1")] == [1, 0, 0.5]
    assert 0.25 < price(tiny(quantize="int8")).draft < 0.4
    assert (price("lookup").widths, price(tiny(), tree=[3, 2]).widths) == ((1, 2, 3), (3, 9))


def test_a_model_that_is_priced_out_leaves_lookup_on():
    assert lengths([RightBetween(0, 999), constant([0.7, 0.3])], "cost-aware")[2:5] == [8, 8, 8]
    assert lengths(constant([0.7, 0.3]), "cost-aware")[2:5] == [0, 0, 0]


@pytest.mark.thorough
def test_probes_are_priced_too(tiny):
    options = {"k": CostAware(row_cost=0.08), "temperature": 1.0, "max_new_tokens": 200}
    (result,) = sj.generate(tiny(), "hi", draft="lookahead", **options)
    assert 0 < result.stats.probes <= 11 * result.stats.rounds / 12
