import jax
import numpy as np
import pytest

import specjax as sj
from specjax.decoder.layouts import LAYOUTS
from tests import golden
from tests.support.checkpoints import counting
from tests.support.tiers import thorough

PROMPTS = golden.read("tiny")["prompts"]
KEY = jax.random.key(0)


@pytest.mark.parametrize("k", [4, thorough(0)])
def test_both_layouts_give_the_same_tokens_from_one_seed(tiny, k):
    options = {"draft": tiny(noise=0.05), "k": k, "temperature": [0, 0.8, 1, 2], "seed": 4}
    replay, retained = (
        sj.generate(tiny(), PROMPTS, layout=layout, max_new_tokens=[40, 33, 1, 0], **options)
        for layout in LAYOUTS
    )
    assert [(r.tokens, r.stats.rounds) for r in replay] == [
        (r.tokens, r.stats.rounds) for r in retained
    ]
    slot = replay[2].stats.committed_kv_bytes  # the prompt's last token, which is retained already
    assert [r.stats.committed_kv_bytes / slot for r in retained] == [39, 32, 0, 0]
    assert [len(result.tokens) for result in retained] == [40, 33, 1, 0]
    assert retained[0].manifest.layout == "retained_frontier"


@pytest.fixture(scope="module")
def example(table):
    """After 12 the draft goes 8, 6, 2 and the target 8, 6, 11. Token 15 is the EOS."""
    target, draft = counting(), counting()
    target[[12, 8, 6]], draft[[12, 8, 6]] = np.eye(16)[[8, 6, 11]], np.eye(16)[[8, 6, 2]]
    target, draft = table(target, eos_token_id=15), table(draft)
    return {name: sj.Decoder(target, draft=draft, k=3, layout=name) for name in LAYOUTS}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("layout", "positions", "committed"),
    [
        ("replay_frontier", (5, 6, 7, 8), (12, 8, 6)),
        ("retained_frontier", (6, 7, 8), (8, 6, 11)),
    ],
)
def test_the_worked_snapshot(example, layout, positions, committed):
    decoder = example[layout]
    state = sj.init(decoder, [1, 4, 7, 9, 3, 12], KEY, max_new_tokens=9)
    (before,) = sj.Manifest.of(decoder, state)
    assert (before.cache_length, before.positions) == (positions[0], positions)

    journal = sj.Journal(decoder, state)
    (commit,) = journal.run("first")
    assert (commit.emitted_token_ids, commit.terminal_kind) == ((8, 6, 11), "correction")
    assert (commit.committed_kv_token_ids, commit.discarded_kv_token_ids) == (committed, (2,))
    (after,) = sj.Manifest.of(decoder, journal.state)
    assert after.prefix == (1, 4, 7, 9, 3, 12, 8, 6, 11) and len(after.prefix) == 9
    assert after.cache_length == {"replay_frontier": 8, "retained_frontier": 9}[layout]


@pytest.mark.thorough
@pytest.mark.parametrize("layout", LAYOUTS)
def test_target_side_draws_and_the_cache_after_each_kind_of_round(example, layout):
    # Rejections after 0, 1 and 2 drafts; a bonus; an EOS after 1 and 0 drafts; the budget.
    prompts = [[6], [8], [12], [0], [13], [14], [0]]
    state = sj.init(example[layout], prompts, KEY, max_new_tokens=[9] * 6 + [4])
    state, info = sj.step(example[layout], state)
    assert info.accepted.tolist() == [0, 1, 2, 3, 2, 1, 3]
    assert state.counters[:4, 1:].sum(axis=1).tolist() == [0 + 2, 1 + 2, 2 + 2, 3 + 1]
    unfed = [0, 0, 0, 0, 1, 1, 1] if layout == "retained_frontier" else [1] * 7
    assert (state.length - state.cache.length).tolist() == unfed


def test_a_state_serves_only_the_kind_of_decoder_that_made_it(example):
    replay, retained = example.values()
    state = sj.init(replay, [1, 4, 7, 9, 3, 12], KEY, max_new_tokens=9)
    with pytest.raises(sj.errors.LayoutMismatch):
        sj.step(retained, state)
    with pytest.raises(sj.errors.ScheduleMismatch, match="3 drafts a round"):
        sj.Journal(sj.Decoder(replay.target), state)
    with pytest.raises(ValueError, match="replay_frontier or retained_frontier"):
        sj.Decoder(replay.target, layout="retained")
