"""Sampled output against exact laws. Each test also shows that it can fail."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

import specjax as sj
from specjax.rules import TokenRule
from tests import golden
from tests.support.tiers import thorough

DRAWS = 20_000
JOINT = golden.read("tiny")["joint"]


class CorrectionFromP(TokenRule):
    """Wrong on purpose."""

    def decide(self, scores, draft, acceptance, terminal):
        decision = super().decide(scores, draft, acceptance, terminal)
        return decision.replace(
            token=terminal.categorical(scores.p[jnp.arange(len(scores.p)), decision.accepted])
        )


class Always(sj.Drafter):
    token: int

    def propose(self, state, context, stream):
        return sj.Draft(jnp.full((len(context.limit), context.k), self.token), context.limit), state


def sample(target, prompt, length, temperature=1.0, draws=DRAWS, **options):
    """The samples of one prompt at each temperature, and the share of drafts that was accepted."""
    prompts = [prompt] * np.size(temperature)
    options |= {"temperature": temperature, "n": draws // len(prompts), "max_new_tokens": length}
    found = sj.rollout(target, prompts, pad_to=len(prompt) + length, **options)
    acceptance = int(found.accepted.sum()) / max(1, int(found.proposed.sum()))
    return np.asarray(found.tokens)[:, len(prompt) :], acceptance


def p_value(outcomes, law):
    law = np.array(law) / np.sum(law)
    counts = np.bincount(outcomes, minlength=len(law))
    assert not counts[law == 0].any()
    assert len(outcomes) * law[law > 0].min() >= 5  # or chi-square would not apply
    return chisquare(counts[law > 0], len(outcomes) * law[law > 0]).pvalue


def joint_p_value(tiny, **options):
    target = tiny("three-tokens")
    tokens, rate = sample(target, JOINT["prompt"], JOINT["length"], JOINT["temperature"], **options)
    return p_value(np.ravel_multi_index(tokens.T, [3] * JOINT["length"]), JOINT["law"]), rate


@pytest.mark.long(keep=1)
@pytest.mark.parametrize("k", [3, thorough(0), thorough(1)])
def test_whole_sequences_follow_the_targets_joint_law(tiny, k):
    significance, acceptance = joint_p_value(tiny, draft=tiny("three-tokens", seed=8), k=k)
    assert significance > 1e-3
    assert acceptance < 0.5  # p and q really differ


@pytest.mark.thorough
def test_generate_follows_the_joint_law_too(tiny):
    options = {"temperature": JOINT["temperature"], "max_new_tokens": JOINT["length"], "k": 3}
    target, draft = tiny("three-tokens"), tiny("three-tokens", seed=8)
    results = sj.generate(
        target, [JOINT["prompt"]] * DRAWS, draft=draft, batch_size=5000, **options
    )
    outcomes = np.ravel_multi_index(np.array([r.tokens for r in results]).T, [3] * JOINT["length"])
    assert p_value(outcomes, JOINT["law"]) > 1e-3


@pytest.mark.thorough
def test_a_correction_from_p_fails_the_same_test(tiny):
    draft = tiny("three-tokens", seed=8)
    assert joint_p_value(tiny, draft=draft, k=3, rule=CorrectionFromP())[0] < 1e-30


@pytest.mark.thorough
def test_a_point_mass_draft_keeps_the_joint_law(tiny):
    significance, acceptance = joint_p_value(tiny, draft=Always(1), k=2)
    assert significance > 1e-3 and acceptance > 0


@pytest.mark.parametrize(
    ("p", "q", "overlap"),
    [
        ([0.2, 0.5, 0.3], [0.6, 0.35, 0.05], 0.6),
        ([0.0, 0.5, 0.5], [1.0, 0.0, 0.0], 0.0),
        ([0.5, 0.5, 0.0], [0.5, 0.5, 0.0], 1.0),
        pytest.param(
            [0.05] * 4 + [0.2] * 4,
            [0.15] * 4 + [0.18, 0.18, 0.02, 0.02],
            0.6,
            marks=pytest.mark.thorough,
        ),
        thorough([0.1] * 10, [0.125] * 8, 0.8),  # embeddings padded to different sizes
    ],
)
def test_one_token_follows_p_and_acceptance_is_the_overlap(table, p, q, overlap):
    tokens, acceptance = sample(table(p), [0], 1, draft=table(q), k=1, draws=50_000)
    assert p_value(tokens[:, 0], p) > 1e-3
    assert acceptance == pytest.approx(overlap, abs=0.008)


@pytest.mark.thorough
def test_a_draft_with_more_ids_never_proposes_them(table):
    tokens, acceptance = sample(table([0.125] * 8), [0], 1, draft=table([0.1] * 10), k=1)
    assert p_value(tokens[:, 0], [1] * 8) > 1e-3 and acceptance == 1


@pytest.mark.thorough
def test_a_draft_that_gives_nan_does_no_harm(table):
    p = [0.2, 0.5, 0.3]
    tokens, _ = sample(table(p), [0], 1, draft=table([np.nan] * 3), k=1)
    assert p_value(tokens[:, 0], p) > 1e-3


@pytest.mark.thorough
def test_temperatures_0_and_1_share_a_batch(table):
    model, temperatures = table(np.exp([0, 3, 3])), [0, 1]
    tokens, _ = sample(model, [0], 1, temperatures, draft=table([0.2, 0.3, 0.5]), k=1)
    assert (tokens[: DRAWS // 2] == 1).all()
    assert p_value(tokens[DRAWS // 2 :, 0], np.exp([0, 3, 3])) > 1e-3
