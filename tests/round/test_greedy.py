"""Greedy tokens against transformers, on transformers with real caches."""

import jax
import pytest

import specjax as sj
from tests import golden
from tests.support import checkpoints
from tests.support.tiers import grid, thorough

GOLDEN = golden.read("tiny")
PROMPTS = GOLDEN["prompts"]
NEAR = 0.05  # the noise of a draft that is right about half the time


def tokens(target, prompts=PROMPTS, max_new_tokens=40, **options):
    return [
        r.tokens for r in sj.generate(target, prompts, max_new_tokens=max_new_tokens, **options)
    ]


@pytest.mark.long(keep=3)
@pytest.mark.parametrize(
    ("name", "k"), grid(["llama", "gpt2"], [0, 1, 4, 7], quick=lambda _, k: k == 4)
)
def test_a_batch_of_unequal_prompts_matches_transformers(tiny, name, k):
    results = sj.generate(tiny(name), PROMPTS, draft=tiny(name, noise=NEAR), k=k, max_new_tokens=40)
    assert [r.tokens for r in results] == GOLDEN["greedy"][name]
    accepted, proposed = (
        sum(getattr(r.stats, n) for r in results) for n in ("accepted", "proposed")
    )
    assert 0 < accepted < proposed if k else proposed == 0


@pytest.mark.parametrize("batch_size", [1, thorough(3)])
def test_any_batch_size_matches_transformers(tiny, batch_size):
    assert (
        tokens(tiny(), draft=tiny(noise=NEAR), k=4, batch_size=batch_size)
        == GOLDEN["greedy"]["llama"]
    )


def test_a_draft_that_is_always_wrong_changes_nothing(tiny):
    results = sj.generate(tiny(), PROMPTS, draft=tiny(seed=9), k=4, max_new_tokens=40)
    assert [r.tokens for r in results] == GOLDEN["greedy"]["llama"]
    assert all(r.stats.acceptance < 0.05 for r in results)


@pytest.mark.thorough
def test_the_drafts_cache_keeps_up_with_full_acceptance(tiny):
    results = sj.generate(tiny(), PROMPTS, draft=tiny(), k=[1, 2, 3, 7], max_new_tokens=40)
    assert [r.tokens for r in results] == GOLDEN["greedy"]["llama"]
    assert [r.stats.acceptance for r in results] == [1, 1, 1, 1]
    assert [r.stats.rounds for r in results] == [20, 14, 10, 5]


@pytest.mark.thorough
def test_an_int8_draft_changes_nothing(tiny):
    assert tokens(tiny(), draft=tiny(quantize="int8"), k=4) == GOLDEN["greedy"]["llama"]


@pytest.mark.thorough
def test_a_draft_with_a_short_context_drafts_while_it_can(tiny, tmp_path):
    short = sj.load(checkpoints.write(tmp_path, checkpoints.llama(max_position_embeddings=16)))
    results = sj.generate(tiny(), PROMPTS, draft=short, k=4, max_new_tokens=40)
    assert [r.tokens for r in results] == GOLDEN["greedy"]["llama"]
    assert [r.stats.acceptance for r in results] == [1, 1, None, None]


@pytest.mark.thorough
def test_the_cache_grows_up_to_the_end_of_the_context(tiny):
    (result,) = sj.generate(tiny(), PROMPTS[3], draft=tiny(), k=4, max_new_tokens=10**12)
    assert result.tokens == GOLDEN["long greedy"]
    assert (result.finish_reason, result.stats.acceptance) == ("length", 1)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "backend",
    ["xla", "pallas-tpu-interpret", "pallas-triton-interpret"],
)
def test_every_back_end_gives_the_same_tokens(tiny, backend):
    target, draft = tiny(backend=backend), tiny(noise=NEAR, backend=backend)
    actual = tokens(target, PROMPTS[1:3], 8, draft=draft, k=2)
    assert actual == [row[:8] for row in GOLDEN["greedy"]["llama"][1:3]]


@pytest.mark.long(keep=1)
@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["auto", "pallas-triton-interpret"])
def test_64_bit_mode_gives_the_same_tokens(tiny, backend):
    with jax.enable_x64(True):
        actual = tokens(tiny(backend=backend), PROMPTS[1], 8, draft=tiny(backend=backend), k=2)
    assert actual == [GOLDEN["greedy"]["llama"][1][:8]]
