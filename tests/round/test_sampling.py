"""Sampled output against exact laws. Each test also shows that it can fail."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

import specjax as sj
from specjax.rules import TokenRule
from tests import golden

pytestmark = pytest.mark.optimised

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
    results = sj.generate(
        target,
        [prompt] * draws,
        max_new_tokens=length,
        temperature=temperature,
        batch_size=5_000,
        **options,
    )
    proposed = max(1, sum(r.stats.proposed for r in results))
    return np.array([r.tokens for r in results]), sum(r.stats.accepted for r in results) / proposed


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


@pytest.mark.parametrize("k", [0, pytest.param(1, marks=pytest.mark.thorough), 3])
def test_whole_sequences_follow_the_targets_joint_law(tiny, k):
    significance, acceptance = joint_p_value(tiny, draft=tiny("three-tokens", seed=8), k=k)
    assert significance > 1e-3
    assert acceptance < 0.5  # p and q really differ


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
        ([0.1] * 10, [0.125] * 8, 0.8),  # embeddings padded to different sizes
    ],
)
def test_one_token_follows_p_and_acceptance_is_the_overlap(table, p, q, overlap):
    tokens, acceptance = sample(table(p), [0], 1, draft=table(q), k=1, draws=50_000)
    assert p_value(tokens[:, 0], p) > 1e-3
    assert acceptance == pytest.approx(overlap, abs=0.008)


def test_a_draft_with_more_ids_never_proposes_them(table):
    tokens, acceptance = sample(table([0.125] * 8), [0], 1, draft=table([0.1] * 10), k=1)
    assert p_value(tokens[:, 0], [1] * 8) > 1e-3 and acceptance == 1


def test_a_draft_that_gives_nan_does_no_harm(table):
    p = [0.2, 0.5, 0.3]
    tokens, _ = sample(table(p), [0], 1, draft=table([np.nan] * 3), k=1)
    assert p_value(tokens[:, 0], p) > 1e-3


def test_temperatures_0_and_1_share_a_batch(table):
    model, temperatures = table(np.exp([0, 3, 3])), [0, 1] * (DRAWS // 2)
    tokens, _ = sample(model, [0], 1, temperatures, draft=table([0.2, 0.3, 0.5]), k=1)
    assert (tokens[::2] == 1).all()
    assert p_value(tokens[1::2, 0], np.exp([0, 3, 3])) > 1e-3


@pytest.fixture
def sampled(tiny):
    def tokens(prompts, **options):
        usual = {"draft": tiny(noise=0.05), "k": 4, "temperature": 1.0, "max_new_tokens": 20}
        return [r.tokens for r in sj.generate(tiny(), prompts, **usual | options)]

    return tokens


def test_a_prompts_tokens_depend_on_its_own_settings_alone(sampled):
    prompts = golden.read("tiny")["prompts"]
    settings = {
        "seed": [7, 2**40 + 7, 7, 3],
        "temperature": [1.0, 0.7, 0.0, 2.0],
        "max_new_tokens": [20, 9, 14, 3],
    }
    alone = [
        sampled(prompt, **{name: values[i] for name, values in settings.items()})[0]
        for i, prompt in enumerate(prompts)
    ]
    assert sampled(prompts, **settings) == alone
    backwards = {name: values[::-1] for name, values in settings.items()}
    assert sampled(prompts[::-1], batch_size=3, **backwards) == alone[::-1]


def test_one_seed_gives_each_prompt_its_own_repeatable_stream(sampled):
    first = sampled([[5]] * 4, seed=7)
    others = sampled([[5]] * 4, seed=8) + sampled([[5]] * 4, seed=2**32 + 7)
    assert len({tuple(row) for row in first + others}) == 12
    assert all(len(set(row)) > 10 for row in first)
    assert sampled([[5]] * 4, seed=7, batch_size=3) == first


def test_a_shorter_budget_gives_a_prefix(sampled):
    rows = sampled([[5]] * 20, seed=[1] * 20, max_new_tokens=list(range(1, 21)), batch_size=4)
    assert rows == [rows[-1][:size] for size in range(1, 21)]
