"""Stops inside a block. The model counts, and drafts for itself so that blocks are long."""

import jax
import numpy as np
import pytest

import specjax as sj
from tests.support.checkpoints import counting

STARTS = range(12)


def test_every_eos_position_and_budget(table):
    model = table(counting(), eos_token_id=[12, 15])
    cases = [(start, budget) for start in STARTS for budget in range(14)]
    prompts, budgets = [[start] for start, _ in cases], [budget for _, budget in cases]
    results = sj.generate(model, prompts, draft=model, k=5, max_new_tokens=budgets, batch_size=200)
    for (start, budget), result in zip(cases, results, strict=True):
        expected = list(range(start + 1, 13))[:budget]
        stats = result.stats
        assert result.tokens == expected
        assert result.finish_reason == ("stop" if 12 in expected else "length")
        assert result.text == bytes(expected).decode().removesuffix(chr(12))
        assert stats.rounds == -(-len(expected) // 6)
        assert stats.proposed == stats.accepted == len(expected) - len(expected) // 6


@pytest.mark.thorough
def test_each_of_several_eos_ids_stops_but_not_in_the_prompt(table):
    model = table(counting(), eos_token_id=[9, 4])
    results = sj.generate(model, [[0], [9, 4]], draft=model, k=5)
    assert [r.tokens for r in results] == [[1, 2, 3, 4], [5, 6, 7, 8, 9]]


@pytest.mark.thorough
def test_an_eos_that_is_rejected_does_not_stop_and_one_that_corrects_does(table):
    model = table(counting(), eos_token_id=3)
    always_eos, never_eos = table(np.eye(16)[3]), table(np.eye(16)[7])
    for draft in always_eos, never_eos:
        (result,) = sj.generate(model, [0], draft=draft, k=4)
        assert (result.tokens, result.finish_reason) == ([1, 2, 3], "stop")
        assert (result.stats.rounds, result.stats.proposed) == (3, 4 + 4 + 1)


@pytest.mark.thorough
def test_without_an_eos_the_budget_or_the_context_ends_it(table):
    model = table(counting())
    results = sj.generate(model, [[0], [0] * 28, [0] * 31], draft=model, k=4, max_new_tokens=6)
    assert [r.tokens for r in results] == [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4], [1]]
    assert {r.finish_reason for r in results} == {"length"}


@pytest.mark.thorough
def test_passes_after_a_rejection_do_not_count(table):
    wrong_after_1 = counting()
    wrong_after_1[1] = np.eye(16)[9]  # drafts 1, 9, 10, 11: pass, fail, pass, pass
    (result,) = sj.generate(
        table(counting()), [0], draft=table(wrong_after_1), k=4, max_new_tokens=7
    )
    assert result.tokens == [1, 2, 3, 4, 5, 6, 7]
    assert (result.stats.rounds, result.stats.proposed, result.stats.accepted) == (2, 8, 1 + 4)
    assert result.stats.acceptance_by_position == [1, 0.5, 1, 1]


@pytest.mark.thorough
@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_are_an_error_only_where_a_token_is_drawn_from_them(table, temperature):
    class NanAfter3(type(table(counting()))):
        def logits(self, features, live):
            return jax.numpy.where(features[..., 3:4] > 0.5, np.nan, super().logits(features, live))

    broken, draft = table(counting()), table(counting())
    object.__setattr__(broken, "__class__", NanAfter3)
    options = {"draft": draft, "k": 4, "temperature": temperature}
    with pytest.raises(FloatingPointError, match=r"NaN .* prompt 2"):
        sj.generate(broken, [[5], [0]], max_new_tokens=4, **options)
    results = sj.generate(broken, [[5], [0]], max_new_tokens=3, **options)
    assert [r.tokens for r in results] == [[6, 7, 8], [1, 2, 3]]
