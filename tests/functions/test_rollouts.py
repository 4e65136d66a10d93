"""`rollout`, against `generate` and against the model's own logits."""

import functools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import specjax as sj
from tests.functions.networks import PROMPTS, cached, logits_after, weights

OPTIONS = {"max_new_tokens": [9, 0, 12], "temperature": 0.7, "seed": 5, "n": [2, 1, 3]}
OWNERS = [0, 0, 1, 2, 2, 2]


def roll(target=None, prompts=PROMPTS, **options):
    target = target or cached(eos_ids=7, version=3)
    return sj.rollout(target, prompts, **{"draft": cached(noise=0.2), "k": 4} | OPTIONS | options)


def assert_same(rollouts, results):
    assert rollouts.output() == [r.tokens for r in results]
    assert rollouts.stopped.tolist() == [r.finish_reason == "stop" for r in results]
    for name in "rounds", "proposed", "accepted":
        assert getattr(rollouts, name).tolist() == [getattr(r.stats, name) for r in results]
    assert (rollouts.version, rollouts.exact) == (results[0].version, results[0].exact)


def test_rollouts_hold_what_generate_gives():
    rollouts = roll()
    results = sj.generate(
        cached(eos_ids=7, version=3), PROMPTS, draft=cached(noise=0.2), k=4, **OPTIONS
    )
    assert_same(rollouts, results)
    assert rollouts.version == 3 and {r.finish_reason for r in results} == {"stop", "length"}
    verdicts = [[d.verdict for each in r.trace.rounds for d in each.drafts] for r in results]
    assert rollouts.tested.tolist() == [v.count("accepted") + v.count("rejected") for v in verdicts]


@pytest.mark.thorough
def test_the_batch_size_changes_nothing():
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5), roll(batch_size=4), roll()
    )


def test_the_arrays_are_padded_aligned_and_on_the_device():
    rollouts = roll()
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(rollouts))
    r = jax.device_get(rollouts)
    for row, (owner, output) in enumerate(zip(OWNERS, r.output(), strict=True)):
        text, first = PROMPTS[owner] + output, len(PROMPTS[owner])
        assert r.tokens[row].tolist() == text + [0] * (32 - len(text))
        assert np.flatnonzero(r.mask[row]).tolist() == list(range(first, len(text)))
        assert (r.prompt_length[row], r.length[row]) == (first, len(text))
        logits = logits_after(text, weights())
        for found, heat in (r.logprobs, 1), (r.sampling_logprobs, 0.7):
            expected = np.zeros(32)
            for at in range(first, len(text)):
                expected[at] = log_softmax(logits[at - 1] / heat)[text[at]]
            np.testing.assert_allclose(found[row], expected, atol=1e-5)


@pytest.mark.thorough
def test_new_prompts_and_versions_compile_nothing_nor_does_a_function_of_the_rollouts(compilations):
    total = jax.jit(lambda rollouts: rollouts.logprobs.sum())
    total(roll())
    target = cached(eos_ids=7)
    with compilations() as events:
        for version in 4, "step 5", "step 6":
            new = target.with_params(weights(1), version=version)
            total(rollouts := roll(new, [[1] * 11, [2, 3], [4]], seed=8))
            assert rollouts.version == version
    assert events == []


@pytest.mark.thorough
def test_the_width_follows_the_need_and_not_the_context():
    lengths = []

    def apply(params, tokens):
        lengths.append(tokens.shape[1])
        return jax.nn.one_hot(tokens, 4)

    model = sj.from_function(apply, (), vocab_size=4)
    lengths.clear()
    assert sj.rollout(model, [1] * 30, max_new_tokens=3).tokens.shape == (1, 64)
    assert sj.rollout(model, [1] * 30, max_new_tokens=3, pad_to=33).mask.shape == (1, 33)
    assert set(lengths) == {33, 64}


def test_rollouts_are_a_corpus():
    rollouts, empty = roll(), sj.drafters.Suffix(capacity=256)
    for corpus, texts in (rollouts, rollouts.output()), ([rollouts] * 2, rollouts.output() * 2):
        np.testing.assert_array_equal(empty.extend(corpus)._corpus, empty.extend(texts)._corpus)
    assert empty.extend(rollouts).size > 0


def test_faults_and_bad_arguments_raise():
    broken = cached(eos_ids=7).with_params(weights() | {"head": weights()["head"] * np.nan})
    with pytest.raises(FloatingPointError, match="for prompt 1"):
        roll(broken)
    for options, message in [
        ({"pad_to": 14}, "pad_to.*from 15 to 32"),
        ({"batch_size": 0}, "batch_size"),
        ({"logprobs": True}, "unexpected keyword"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            roll(**options)
    with pytest.raises(ValueError, match="at least one prompt"):
        sj.rollout(cached(), [])
