"""On a vocabulary of two tokens, the engine and a round in plain Python both match the target."""

import collections
import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chisquare

import specjax as sj
from specjax.checker.enumeration import enumerate_laws
from specjax.checker.exact import in_float64
from specjax.checker.harness import Harness
from specjax.checker.toy import toy_pair
from specjax.sampling.settings import Request
from specjax_models.devices.backends import choose
from tests.support.plug_ins import Affine

PROMPT = (0, 1)
# A temperature and a bias, in one order for the target and in the other for the draft.
TARGET_POLICY = [Affine(scale=1 / 0.8), Affine(bias=(0.3, -0.2))]
DRAFT_POLICY = [Affine(bias=(-0.1, 0.4)), Affine(scale=1 / 1.3)]


@pytest.fixture(scope="module")
def pair():
    toys = toy_pair(np.random.default_rng(7), 2, PROMPT, 4, zeros=False)
    return [toy.replace(card=dataclasses.replace(toy.card, eos_ids=())) for toy in toys]


def max_shifted(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def online(logits):
    top, total = -math.inf, 0.0
    for block in logits:
        new_top = max(top, block)
        top, total = new_top, total * math.exp(top - new_top) + math.exp(block - new_top)
    return np.exp(logits - top) / total


def rows(pair, softmax):
    def p(output):
        return softmax(pair[0].after(PROMPT + output) / 0.8 + [0.3, -0.2])

    def q(output):
        return softmax((pair[1].after(PROMPT + output) + np.array([-0.1, 0.4])) / 1.3)

    return p, q


def texts(length):
    return list(itertools.product((0, 1), repeat=length))


def chain(row, text, start=0):
    return math.prod(row(text[:i])[text[i]] for i in range(start, len(text)))


def oracle(p, q, k):
    """Returns each text's probability if one round runs and the target fills up k + 1 tokens."""
    rounds = collections.Counter()
    for path in texts(k):
        mass = chain(q, path)
        for i, token in enumerate(path):
            kept = sj.coupling.acceptance_probability(p(path[:i]), q(path[:i]))[token]
            for correction, share in enumerate(sj.coupling.residual(p(path[:i]), q(path[:i]))):
                rounds[*path[:i], correction] += mass * (1 - kept) * share
            mass *= kept
        for bonus, share in enumerate(p(path)):
            rounds[*path, bonus] += mass * share
    return [
        sum(rounds[text[:n]] * chain(p, text, n) for n in range(1, k + 2)) for text in texts(k + 1)
    ]


def decoder(pair, k, **options):
    policies = {"processors": TARGET_POLICY, "draft_processors": DRAFT_POLICY}
    return sj.Decoder(pair[0], draft=pair[1], k=k, **policies, **options)


@pytest.mark.parametrize(
    ("k", "layout"),
    [(2, "retained_frontier"), pytest.param(3, "replay_frontier", marks=pytest.mark.thorough)],
)
def test_the_oracle_and_the_engine_give_the_targets_joint_law(pair, k, layout):
    target = [chain(rows(pair, max_shifted)[0], text) for text in texts(k + 1)]
    for softmax in max_shifted, online:
        assert_allclose(oracle(*rows(pair, softmax), k), target, rtol=0, atol=1e-14)
    with in_float64():
        request = Request(PROMPT, k, k + 1, temperature=1.0)
        (law,) = enumerate_laws(
            Harness(decoder(pair, k, layout=layout), sj.step, [request], 32)
        ).laws
    assert sorted(law) == texts(k + 1)
    assert_allclose([law[text] for text in texts(k + 1)], target, rtol=0, atol=1e-14)


@pytest.mark.thorough
def test_samples_follow_that_law_under_either_softmax(pair):
    def sample(backend, n):
        models = [toy.replace(backend=choose(backend)) for toy in pair]
        harness = Harness(decoder(models, 2), sj.step, [Request(PROMPT, 2, 3, temperature=1.0)], n)
        return jax.device_get(
            harness.finish(harness.batch_of([0], np.random.default_rng(0)))
        ).output()

    found = sample("xla", 20_000)
    target = np.array([chain(rows(pair, max_shifted)[0], text) for text in texts(3)])
    assert chisquare([found.count(list(text)) for text in texts(3)], 20_000 * target).pvalue > 1e-3
    assert sample("pallas-triton-interpret", 32) == found[:32]  # the kernels' softmax is online
