"""Each setting against transformers, at every position of a block."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import specjax as sj
from specjax.checker import reference_settings
from specjax.decoder.plug_ins import target_policy
from specjax.inputs.keywords import SAMPLING_KEYWORDS
from specjax.sampling.settings import Request, Settings
from specjax.sampling.temperature import _reach_by_digits, temper
from tests import golden
from tests.support.checkpoints import counting
from tests.support.trials import without_recurrent_toy

GOLDEN, PROMPTS = golden.read("settings"), golden.read("tiny")["prompts"]


def columns(cases):
    """One keyword for each setting that any case has, with a value for each case."""
    return {name: [case.get(name) for case in cases] for name in set().union(*cases)}


@pytest.mark.parametrize("k", [pytest.param(0, marks=pytest.mark.thorough), 4])
def test_greedy_tokens_equal_those_of_transformers_with_settings_mixed_in_a_batch(tiny, k):
    cases = [case["settings"] for case in GOLDEN["greedy"] for _ in PROMPTS]
    prompts, draft = PROMPTS * len(GOLDEN["greedy"]), tiny(noise=0.05)
    results = sj.generate(tiny(), prompts, draft=draft, k=k, max_new_tokens=40, **columns(cases))
    assert [r.tokens for r in results] == [t for case in GOLDEN["greedy"] for t in case["tokens"]]
    assert all(r.stats.accepted > 0 for r in results[-4:]) == (k > 0)
    assert results[4].manifest.settings == ("repetition_penalty=1.6",)


@pytest.mark.long(keep=2)
@pytest.mark.thorough
@pytest.mark.parametrize("case", GOLDEN["greedy"], ids=lambda case: min(case["settings"]))
def test_each_setting_alone_gives_the_tokens_of_transformers(tiny, case):
    options = {"draft": tiny(noise=0.05), "k": 4, "max_new_tokens": 40, **case["settings"]}
    assert [r.tokens for r in sj.generate(tiny(), PROMPTS, **options)] == case["tokens"]


def test_truncated_laws_equal_those_of_transformers(tiny):
    cases = GOLDEN["first token"]
    decoder = sj.Decoder(tiny(), layout="retained_frontier")
    options = columns([case["settings"] for case in cases])
    state = sj.init(decoder, [PROMPTS[2]] * len(cases), jax.random.key(0), **options)
    laws = jax.jit(lambda s: jax.nn.softmax(target_policy(decoder, s)(s.frontier_logits)))(state)
    for law, case in zip(np.asarray(laws), cases, strict=True):
        assert np.flatnonzero(law).tolist() == list(map(int, case["law"]))
        assert_allclose(law[law > 0], list(case["law"].values()), atol=1e-5)


def law(logits, temperature=1.0, **options):
    request = Request([0], temperature=temperature, **options)
    rows = Settings.of([request], dict.fromkeys(["top_k", "top_p", "min_p"], ()))
    return np.asarray(jax.nn.softmax(jax.jit(temper)(jnp.array([logits], "float32"), rows))[0])


@pytest.mark.parametrize(
    ("p", "options", "expected"),
    [
        ([0.5, 0.3, 0.2], {"temperature": 0.5, "top_p": 0.85}, [0.735, 0.265, 0]),
        *(([0.5, 0.3, 0.2], {"top_k": off}, [0.5, 0.3, 0.2]) for off in (0, 3, 100)),
        ([0.5, 0.3, 0.2], {"top_k": 2}, [0.625, 0.375, 0]),
        ([0.2, 0.5, 0.3], {"top_p": 0}, [0, 1, 0]),
        ([0.5, 0.3, 0.2], {"min_p": 0.5}, [0.625, 0.375, 0]),
        ([0.4, 0.4, 0.2], {"top_k": 1}, [0.5, 0.5, 0]),
        ([0.4, 0.4, 0.2], {"top_p": 0.3}, [0, 1, 0]),
        ([0.4, 0.4, 0.2], {"temperature": 0, "top_p": 0.3, "top_k": 2}, [1, 0, 0]),
    ],
)
def test_truncation_at_its_edges(p, options, expected):
    assert_allclose(law(np.log(p) - 50, **options), expected, atol=1e-3)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    logits=st.lists(st.sampled_from([-np.inf, -200, -3, -0.5, 0, 1e-3, 2]), min_size=8, max_size=8),
    top_k=st.integers(0, 10),
    top_p=st.sampled_from([0, 0.123, 0.617, 0.937, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
)
def test_truncation_equals_a_sort(logits, top_k, top_p, min_p):
    logits, options = [*logits, 0.0], {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    expected = reference_settings.probabilities(
        np.array(logits), Request([0], temperature=1.0, **options)
    )
    assert_allclose(law(logits, **options), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.thorough)])
def test_the_search_of_accelerators_finds_the_edge_that_a_sort_finds(dtype):
    random = np.random.default_rng(0)
    sizes = np.exp(random.uniform(-80, 80, (60, 40))).astype(dtype)
    sizes[:20] = 1 + np.finfo(dtype).eps * random.integers(0, 50, (20, 40))  # neighbours and ties
    sizes[:, 0], sizes[::3, -5:] = 0, np.inf
    distance, spare = sizes.view(dtype.replace("float", "int")), random.integers(0, 40, (60, 1))
    with jax.enable_x64(dtype == "float64"):
        found = jax.jit(_reach_by_digits)(distance, np.ones_like(sizes), spare.astype(dtype))
    assert np.array_equal(found, np.take_along_axis(np.sort(distance), 39 - spare, axis=1))


def test_the_typed_keywords_are_those_that_are_checked():
    assert sj.Sampling.__annotations__.keys() == SAMPLING_KEYWORDS.keys()


def test_nothing_sorts_the_vocabulary():
    rows = Settings.of([Request([0])], dict.fromkeys(["top_k", "top_p", "min_p"], ()))
    assert "sort" not in str(jax.make_jaxpr(temper)(jnp.zeros((1, 5, 1000)), rows))


@pytest.mark.thorough
def test_penalties_follow_each_positions_own_history(table):
    model = table(jax.nn.softmax(np.array([2, 1.5, 0])))
    options = {"k": [1, 2, 3, 5], "frequency_penalty": 0.6, "max_new_tokens": 8}
    for draft in model, table([0, 0, 1]):
        results = sj.generate(model, [[0]] * 4, draft=draft, **options)
        assert [r.tokens for r in results] == [[0, 1, 0, 1, 0, 1, 0, 2]] * 4
        assert (results[3].stats.acceptance == 1) == (draft is model)


@pytest.mark.thorough
def test_a_banned_pair_inside_a_block_is_masked_at_its_place_alone(table):
    model = table(counting(5) + 0.1 * np.eye(5)[4])
    options = {"no_repeat_ngram_size": [2, 3], "max_new_tokens": 3}
    results = sj.generate(model, [[1, 2, 0]] * 2, draft=model, k=3, **options)
    assert [r.tokens for r in results] == [[1, 4, 0], [1, 2, 3]]


@pytest.mark.thorough
def test_the_draft_has_its_own_sampling_and_the_target_keeps_its_law(table):
    p = [0.2, 0.5, 0.3]
    own = [{}, {"draft_temperature": 0}, {"draft_top_k": 2}, {"draft_top_p": 0.4}]
    options = {"k": 1, "n": 2000, "temperature": 1, "max_new_tokens": 1, "batch_size": 1000}
    results = sj.generate(table(p), [[0]] * 4, draft=table(p), **options, **columns(own))
    for first, acceptance in zip(range(0, 8000, 2000), [1, 0.5, 0.8, 0.5], strict=True):
        some = results[first : first + 2000]
        assert np.mean([r.stats.accepted for r in some]) == pytest.approx(acceptance, abs=0.04)
        assert_allclose(np.bincount([r.tokens[0] for r in some]) / 2000, p, atol=0.04)


SAMPLED = {
    "top_k": 3,
    "top_p": 0.8,
    "min_p": 0.15,
    "repetition_penalty": 1.3,
    "presence_penalty": 0.4,
    "frequency_penalty": 0.3,
    "no_repeat_ngram_size": 4,
    "min_new_tokens": 2,
    "logit_bias": {0: 0.5, 3: -1},
    "stop": ["ab", "ccc"],
    "draft_temperature": 1.2,
    "draft_top_k": 2,
    "draft_top_p": 0.9,
}
ALONE = [*SAMPLED.items(), ("stop_token_ids", [1]), ("regex", "(a|bc)*c?")]


@pytest.mark.long(keep=2)
@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [SAMPLED, *({name: value} for name, value in ALONE)],
    ids=lambda options: min(options) if len(options) == 1 else "all",
)
def test_the_checker_passes(options):
    sizes = {"k": 3, "vocab_size": 4, "samples": 4000, "layout": "replay_frontier"}
    with without_recurrent_toy():
        report = sj.check(strict=True, quiet=True, **sizes, **options)
    assert [finding.status for finding in report.findings] == ["passed"] * 4, str(report)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ({"top_k": 0.9}, "top_k must be an integer"),
        ({"top_k": [1, 2, 3]}, "3 values for 2 prompts"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"presence_penalty": float("nan")}, "presence_penalty must be"),
        ({"logit_bias": {258: 1}}, "id 258, and the vocabulary has 258"),
        ({"logit_bias": {1: float("inf")}}, "a value of logit_bias"),
        ({"logit_bias": {"the": 1}}, "a token id in logit_bias"),
        ({"stop": ""}, "not empty"),
        ({"stop": "x" * 257}, "up to 256 bytes"),
        ({"stop": [["a"], ["b"], ["c"]]}, "3 values for 2 prompts"),
        ({"stop_token_ids": [-1]}, "an id in stop_token_ids"),
        ({"n": 0}, "n must be"),
        ({"topp": 0.9}, "unexpected keyword argument 'topp'; did you mean 'top_p'"),
    ],
)
def test_bad_settings_are_named(tiny, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        sj.generate(tiny(), ["a", "b"], **options)


def test_settings_that_leave_no_token_are_an_error(table):
    with pytest.raises(sj.errors.NoTokenAllowed, match="every token for prompt 2") as error:
        sj.generate(table(counting(5)), [[0], [0]], no_repeat_ngram_size=1, max_new_tokens=[2, 9])
    assert [result and result.tokens for result in error.value.results] == [[1, 2], None]
