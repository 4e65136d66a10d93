"""A user's recurrent model speculates as a target and as a draft, against a float64 loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax.checker.harness import Harness
from specjax.checker.invariants import check_state
from specjax.checker.subject import Resting
from specjax.round import propose
from specjax.sampling.settings import Request
from specjax_models import prefill
from specjax_models.contract.cache import bytes_of
from tests.functions import mamba
from tests.functions.mamba import VOCAB, greedy, model
from tests.golden.saved import finish
from tests.support.tiers import thorough

NOISE = 0.08
PROMPTS = [np.random.RandomState(n).randint(VOCAB, size=n).tolist() for n in (240, 1, 70)]
EXPECTED = [greedy(prompt, 30) for prompt in PROMPTS]


@pytest.mark.parametrize("form", [thorough("step"), "steps"])
def test_the_check_of_a_model_passes(form):
    report = sj.check(model=model(form), quiet=True)
    assert report and len(report.findings) == 8, str(report)


@pytest.mark.thorough
@pytest.mark.long(keep=0)
def test_it_finds_steps_that_let_padding_into_the_state():
    def careless(params, state, tokens, live):
        return mamba.steps(params, state, tokens, jnp.ones_like(live))

    report = sj.check(model=model("steps", steps=careless), quiet=True)
    assert "padding" in {finding.check for finding in report.failures}


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize(
    ("target", "draft", "options"),
    [
        ("step", "steps", {"k": Resting(4)}),
        ("steps", "step", {"k": 11, "layout": "retained_frontier"}),
        ("steps", "step", {"tree": [2, 2, 1]}),
        ("step", "steps", {"tree": sj.trees.Dynamic(6), "layout": "retained_frontier"}),
    ],
    ids=["resting", "long chain", "tree", "dynamic tree"],
)
def test_greedy_tokens_as_rows_grow_and_are_refilled(target, draft, options):
    options = options | {"draft": model(draft, NOISE), "max_new_tokens": 30, "batch_size": 2}
    results = sj.generate(model(target), PROMPTS, **options)
    assert [result.tokens for result in results] == EXPECTED
    assert 0.2 < np.mean([result.stats.acceptance for result in results]) < 1


@pytest.mark.thorough
@pytest.mark.long(keep=0)
def test_both_states_follow_the_text_and_are_saved(tmp_path):
    decoder = sj.Decoder(model("steps"), draft=model("step", NOISE), k=3)
    state = sj.init(decoder, PROMPTS[1:], jax.random.key(0), max_new_tokens=30)
    for _ in range(4):
        state, _ = sj.step(decoder, state)
    drafts = jax.jit(propose)(decoder, state)[1].tokens.tolist()
    texts = [prompt + output for prompt, output in zip(PROMPTS[1:], state.output(), strict=True)]
    assert drafts == [greedy(text, 3, NOISE) for text in texts]
    sj.save(tmp_path, decoder, state)
    assert finish(decoder, sj.resume(tmp_path, decoder)) == EXPECTED[1:]

    requests = [Request(prompt, 3, 30, temperature=1.0) for prompt in PROMPTS[1:]]
    finding = check_state(Harness(decoder, sj.step, requests, 2), np.random.default_rng(0))
    assert finding.status == "passed", finding.summary


def test_a_drafts_nan_reaches_no_token_before_it():
    params = mamba.weights() | {"embed": mamba.weights()["embed"].at[7].set(jnp.nan)}

    @jax.jit
    def features(model):
        block = sj.Block.chain(jnp.array([[1, 2, 7, 3]]), jnp.array([4]))
        found, cache = model.extend(model.empty_cache(1, 8), block)
        return found[0], model.commit(cache, jnp.array([2])).state

    found, state = features(model("steps", params=params))
    expected, clean = features(model("steps"))
    np.testing.assert_allclose(found[:2], expected[:2], atol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, state, clean)
    assert np.isnan(found[2:]).all()


def test_a_chain_that_is_kept_whole_is_read_once_and_going_back_is_marked():
    calls = []

    def counted(params, state, token):
        jax.debug.callback(lambda: calls.append(None))
        return mamba.step(params, state, token)

    target = model("step", step=counted)
    cache = jax.jit(prefill)(target, jnp.ones((2, 16), int), jnp.array([5, 5]))
    jax.effects_barrier()
    assert len(calls) == 5
    ssm = jax.jit(type(target).commit)(target, cache, jnp.array([0, 4])).state["ssm"]
    assert (ssm[0] == mamba.START).all() and np.isnan(ssm[1]).all()


def test_the_cache_keeps_no_state_for_each_draft():
    def size(k):
        decoder = sj.Decoder(model("step"), draft="lookup", k=k)
        return bytes_of(jax.eval_shape(lambda: sj.init(decoder, [1], jax.random.key(0))).cache)

    assert size(32) == size(1) == 2 * bytes_of(mamba.state(1)) + 4 * (256 + 2)


def test_only_a_target_that_reads_many_tokens_at_once_is_worth_drafting_for():
    def cost(form):
        return sj.controllers.Price.of(sj.drafters.Lookup(), model(form), 4).rounds[-1]

    assert cost("step") == pytest.approx(5) and cost("steps") < 2


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"state": None}, "`step` is of no use without `state`"),
        ({"step": None}, "exactly one of `step` and `steps`"),
        ({"steps": mamba.steps}, "exactly one of `step` and `steps`"),
        ({"cache": print, "extend": print}, "give `cache` or `state`, not both"),
        ({"state": mamba.state(1)}, "state must be a function"),
        ({"state": lambda batch: ()}, "must give arrays"),
        ({"state": lambda batch: jnp.zeros((2, batch))}, "needs the row as its first axis"),
        ({"step": lambda *given: mamba.step(*given)[0]}, "must return its output and the state"),
        ({"step": lambda p, s, t: (t[:, None] / 2, s)}, r"step gave float32\[2, 1\]"),
        ({"step": lambda *given: (mamba.step(*given)[0], {})}, "a state like the one it got"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_functions_are_named(keywords, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        model("step", **keywords)
