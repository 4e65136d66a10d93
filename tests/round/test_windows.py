"""Decoding far past a sliding window, where the caches of target and draft have wrapped round."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax.batch.prefill import lay_out, start
from specjax.checker.harness import Harness
from specjax.checker.invariants import check_state
from specjax.drafters import KINDS, CrossTokenizer, FirstOf, Lookahead, Lookup
from specjax.sampling.settings import Request
from specjax.trees import Dynamic
from tests import golden
from tests.mesh.meshes import mesh_of
from tests.support.tiers import thorough

GOLDEN = golden.read("windows")
PROMPTS = GOLDEN["prompts"]


@pytest.mark.long(keep=3)
@pytest.mark.parametrize(
    ("name", "backend", "options"),
    [
        thorough("gemma3", "auto", {"draft": "model", "tree": [2, 2, 1]}),
        thorough("mistral", "xla", {"draft": "model", "k": 130}),
        thorough("mistral-alternating", "auto", {"draft": "model", "k": 4}),
        thorough("mistral", "auto", {"draft": Lookahead(), "layout": "retained_frontier"}),
        thorough("gemma3", "xla", {"draft": "early-exit:2", "layout": "retained_frontier"}),
        thorough("mistral", "auto", {"draft": "early-exit:1", "tree": [3, 1]}),
    ],
)
def test_greedy_tokens_are_those_of_transformers(tiny, name, backend, options):
    """The first row outgrows its capacity, and the second takes its place in a wrapped ring."""
    if options["draft"] == "model":
        options = options | {"draft": tiny(name, noise=0.02, backend=backend)}
    target = tiny(name, backend=backend)
    results = sj.generate(
        target, [*PROMPTS, PROMPTS[1]], max_new_tokens=170, batch_size=2, **options
    )
    assert [r.tokens for r in results] == [*GOLDEN["greedy"][name], GOLDEN["greedy"][name][1]]


@pytest.mark.long(keep=0)
@pytest.mark.thorough
def test_rings_are_made_and_grown_on_a_mesh(tiny):
    """The capacity goes from 256 to 512, and with 130 drafts only the second has a ring."""
    target = tiny("mistral", mesh=mesh_of("2x2"))
    results = sj.generate(target, PROMPTS, draft="lookup", k=130, max_new_tokens=170)
    assert [result.tokens for result in results] == GOLDEN["greedy"]["mistral"]


@pytest.mark.thorough
def test_a_drafter_that_goes_back_past_its_ring_reads_the_text_again(tiny):
    """At 192 tokens it drops 128, and the 32 that still agree have left its ring."""
    model = tiny("mistral")
    options = {"logit_bias": dict.fromkeys(range(128, 258), -100.0), "temperature": 1.0}
    drafter = CrossTokenizer(model, window=256)
    (result,) = sj.generate(
        model, [97, 98] * 80, draft=drafter, k=4, max_new_tokens=80, chat=False, **options
    )
    # Two layers with a window of 5 see 9 tokens, so the dropped start changes nothing.
    assert result.stats.acceptance == 1 and result.stats.rounds == 16


class Rereader(sj.Drafter):
    """It goes 150 tokens back in the target's cache, reads them as one block, and drafts one."""

    def propose(self, state, context, stream):
        target, start = context.target, jnp.maximum(context.length - 150, 0)
        block = sj.Block.window(context.tokens, start, context.length, 150)
        features, cache = target.extend(target.commit(context.cache, start), block)
        last = features[jnp.arange(len(start)), context.length - start - 1]
        best = target.logits(last, context.limit > 0).argmax(axis=1).astype(jnp.int32)
        cache = target.commit(cache, context.cache.length)
        return sj.Draft(best[:, None], context.limit, cache=cache), state


@pytest.mark.thorough
def test_a_users_drafter_may_go_anywhere_in_the_targets_cache(tiny):
    (result,) = sj.generate(tiny("gemma3"), PROMPTS[0], draft=Rereader(), k=1, max_new_tokens=20)
    assert result.tokens == GOLDEN["greedy"]["gemma3"][0][:20]
    assert result.stats.acceptance == 1


def test_the_target_has_rings_unless_a_drafter_needs_its_whole_cache(tiny):
    class Modest(Lookup):
        needs_whole_cache = False

    def has_rings(draft):
        decoder = sj.Decoder(tiny("gemma3"), draft=draft, k=1)
        rows = lay_out(decoder, [Request([0])], 256, {})
        return bool(jax.eval_shape(start, decoder, rows).cache.rings)

    assert has_rings(FirstOf([Lookup(), Modest()]))
    assert not has_rings(FirstOf([Lookup(), Rereader()]))


@pytest.mark.thorough
def test_the_state_check_examines_a_ring(tiny):
    def spoiling(decoder, state):
        state, info = sj.step(decoder, state)
        ((window, ring),) = state.cache.rings.items()
        ring = ring.replace(values=ring.values.at[:, 1, :, 228 % ring.size].add(1))
        return state.replace(cache=state.cache.replace(rings={window: ring})), info

    def finding(step):
        harness = Harness(decoder, step, [Request(PROMPTS[0], 2, 8, temperature=1.0)], 2)
        return check_state(harness, np.random.default_rng(0))

    decoder = sj.Decoder(tiny("gemma3"), draft="lookup", k=2)
    assert finding(sj.step).status == "passed"
    assert "the cache's slot 228 is not what a prefill gives" in finding(spoiling).summary


@pytest.mark.thorough
def test_a_refreshed_state_goes_on_to_the_same_tokens(tiny):
    decoder = sj.Decoder(tiny("gemma3"), draft="lookup", k=2)
    state = sj.init(decoder, PROMPTS, jax.random.key(0), max_new_tokens=20)
    while state.running.any():
        state = sj.refresh(decoder, sj.step(decoder, state)[0])
    assert state.output() == [tokens[:20] for tokens in GOLDEN["greedy"]["gemma3"]]


@pytest.mark.long(keep=0)
@pytest.mark.thorough
def test_admitting_a_row_begins_a_ring_under_transactions_and_a_learned_tree(tiny):
    """The window is 66, so a ring has 256 slots, and begins when the capacity goes past that."""
    target, key = tiny("mistral-alternating"), jax.random.key(0)
    expected = GOLDEN["greedy"]["mistral-alternating"]
    draft = KINDS["eagle3"].create(target)
    decoder = sj.Decoder(target, draft=draft, tree=Dynamic(6, depth=3), layout="retained_frontier")
    state = sj.init(decoder, [PROMPTS[1], [1]], key, max_new_tokens=[40, 0])
    assert not state.cache.rings
    state = sj.admit(decoder, state, 1, PROMPTS[0], key, max_new_tokens=40)
    assert state.cache.rings
    journal = sj.Journal(decoder, state)
    for turn in range(40):
        journal.run(str(turn))
    assert journal.state.output() == [expected[1][:40], expected[0][:40]]
