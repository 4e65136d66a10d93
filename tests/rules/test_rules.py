"""The rules against their papers' figures."""

import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax.checker.reference import Reference, distance
from specjax.rules import Lenient, Relaxed, Typical
from specjax.sampling.settings import Request
from tests.support.one_round import TOY_A, accepted, constant, first_token, law

thorough = pytest.mark.thorough


def exactly(value):
    return pytest.approx(value, abs=1e-12)


@pytest.mark.thorough
def test_block_verification_accepts_11_ninths_where_the_token_rule_accepts_10():
    p, q = [1 / 3, 2 / 3], [2 / 3, 1 / 3]
    assert accepted(p, q, k=2, rule="token") == exactly(10 / 9)
    assert accepted(p, q, k=2, rule="block") == exactly(11 / 9)


class IndependentTraversal(sj.rules.BlockRule):
    draw = sj.rules.SpecInfer.draw


@pytest.mark.long(keep=2)
@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ({"tree": [2, 2], "rule": "traversal"}, 619 / 320),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                ({"tree": [2], "rule": "specinfer"}, 0.82),
                ({"tree": [2], "rule": "sequoia"}, 0.975),
                ({"tree": sj.trees.Dynamic(2, depth=1)}, 0.85),
                ({"tree": [2, 2], "rule": "specinfer"}, 1.4924),
                ({"tree": [2, 2], "rule": IndependentTraversal()}, 1.5464),
                ({"tree": [2, 2]}, 3081 / 1600),
            ]
        ),
    ],
    ids=str,
)
def test_trees_accept_what_the_papers_rules_do(method, expected):
    assert accepted(*TOY_A, **method) == exactly(expected)


@thorough
@pytest.mark.parametrize("seed", range(3))
def test_a_tree_with_one_child_a_node_is_a_chain_and_block_is_never_behind(seed):
    p, q = np.random.default_rng(seed).dirichlet(np.ones(3), size=2)
    for rule in "token", "block":
        assert law(p, q, tree=[1, 1, 1], rule=rule) == exactly(law(p, q, k=3, rule=rule))
    assert accepted(p, q, k=3, rule="block") >= accepted(p, q, k=3) - 1e-12


@thorough
def test_the_unsure_draft_is_still_verified():
    found = law(*TOY_A, k=sj.controllers.Confidence(2, threshold=0.4))
    assert first_token(found) == exactly(TOY_A[0])
    assert {tokens[0] for tokens in found if len(tokens) == 3} == {0}
    assert {tokens[0] for tokens in found if len(tokens) == 2} == {0, 1, 2}


@pytest.mark.long(keep=1)
@pytest.mark.parametrize(
    "name", ["model", *(pytest.param(name, marks=thorough) for name in ("tree", "suffix"))]
)
def test_gumbel_gives_the_text_of_plain_decoding_whatever_drafts(tiny, name):
    options = {"temperature": [0.3, 1.0], "top_p": 0.95, "seed": 4, "max_new_tokens": 40}

    def run(**method):
        results = sj.generate(tiny(), ["abab", "x"], **options, **method)
        return [r.tokens for r in results], sum(r.stats.accepted for r in results)

    plain, _ = run()
    method = {
        "model": {"draft": tiny(noise=0.05), "k": 3},
        "tree": {"draft": "early-exit:1", "tree": [2, 1]},
        "suffix": {"draft": sj.drafters.Suffix(capacity=128).extend(plain), "k": 6},
    }[name]
    tokens, kept = run(rule="gumbel", **method)
    assert tokens == plain and kept > 10


@thorough
def test_gumbel_drafts_match_as_often_as_the_closed_form_says():
    target, draft = map(constant, TOY_A)
    options = {"temperature": 1.0, "max_new_tokens": 1, "n": 2**15, "batch_size": 2**12}
    rollouts = sj.rollout(target, [0], draft=draft, k=1, rule="gumbel", **options)
    assert np.mean(rollouts.accepted) == pytest.approx(111 / 160, abs=0.01)


@thorough
@pytest.mark.long(keep=2)
@pytest.mark.parametrize(
    "method",
    [
        {"rule": "block"},
        {"tree": [3, 1]},
        {"tree": [3, 1], "rule": "specinfer"},
        {"rule": Lenient(0.8)},
    ],
    ids=str,
)
def test_a_traces_uniforms_and_ratios_explain_its_verdicts(method):
    target, draft = map(constant, TOY_A)
    options = {"temperature": 1.0, "max_new_tokens": 25, "n": 20, "batch_size": 20}
    results = sj.generate(target, [0], draft=draft, **{"k": 4} | method, **options)
    drafts = [d for r in results for round_ in r.trace[:3] for d in round_.drafts]
    tested = {
        (d.uniform < d.ratio, d.verdict == "accepted") for d in drafts if d.uniform is not None
    }
    assert tested == {(True, True), (False, False)}


def test_lenience_gives_the_law_that_its_formula_does():
    found = law(*TOY_A, k=1, rule=Lenient(0.8))
    assert first_token(found) == exactly([0.375, 0.4875, 0.1375])
    assert sum(mass for tokens, mass in found.items() if len(tokens) == 2) == exactly(0.775)


class Says(sj.Drafter):
    token: int

    def propose(self, state, context, stream):
        return sj.Draft(jnp.full((len(context.length), 1), self.token), context.limit), state


@thorough
@pytest.mark.parametrize(
    ("rule", "temperature", "kept"),
    [
        (Lenient(0.5), 0, [0, 1]),
        (Lenient(1.0), 0, [1]),
        (Relaxed(top=1, gap=9.0), 0, [1]),
        (Relaxed(top=2, gap=9.0), 0, [0, 1]),
        (Relaxed(top=3, gap=1.0), 0, [0, 1]),  # the gaps are 0.61 and 1.30
        (Relaxed(top=3, gap=1.5), 0, [0, 1, 2]),
        (Typical(), 0, [1]),
        (Typical(), 1, [0, 1, 2]),
        (Typical(0.2, 1.0), 1, [0, 1]),
        (Typical(0.9, 1.0), 1, [1]),  # exp(-entropy) is 0.377
        (Typical(0.9, 0.5), 1, [0, 1]),
    ],
    ids=str,
)
def test_a_threshold_keeps_the_drafts_that_its_paper_says(rule, temperature, kept):
    options = {"temperature": temperature, "k": 1, "rule": rule}
    found = [accepted(*TOY_A, draft=Says(token), **options) for token in range(5)]
    assert found == exactly([float(token in kept) for token in range(5)])


@thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("rule", ["lenient", "relaxed", "typical"])
def test_an_inexact_rule_is_labelled_and_the_checker_measures_it(rule, tiny):
    (result,) = sj.generate(tiny(), "hi", draft="lookup", k=4, rule=rule, max_new_tokens=3)
    report = sj.check(rule=rule, k=2, vocab_size=3, samples=2000, layout="replay_frontier")
    figures = report.findings[0].figures
    assert not result.exact and not report
    assert 0.05 < figures["total_variation"] <= figures["largest_total_variation"] <= 1 + 1e-12
    assert f"is {figures['total_variation']:.3g} from" in report.findings[0].summary


def test_the_distance_is_the_total_variation_of_whole_texts():
    request = Request([0], max_new_tokens=2, temperature=1.0)
    reference = Reference(sj.Decoder(constant([0.25, 0.75])), request, 2)
    found = {(1, 1): 0.5, (1, 0): 0.25, (2, 2): 0.25}  # against 9/16, 3/16, and 1/4 after a 0
    assert distance(reference.events(found)) == exactly((1 / 16 + 1 / 16 + 1 / 4 + 1 / 4) / 2)
