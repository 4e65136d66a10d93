"""The pure core: `Decoder`, `init` and `step`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from hypothesis import given, settings
from hypothesis import strategies as st

import specjax as sj
from specjax.core.randomness import Purpose, Stream
from specjax.drafters import ModelDrafter
from specjax_models import prefill
from tests import golden
from tests.support.checkpoints import counting
from tests.support.trees import ancestry, random_parents

GOLDEN = golden.read("tiny")
PROMPTS, GREEDY = GOLDEN["prompts"], GOLDEN["greedy"]["llama"]
KEY = jax.random.key(3)


def assert_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.fixture(scope="module")
def decoder(tiny):
    return sj.Decoder(tiny(), draft=tiny(noise=0.05), k=4)


def test_step_under_scan_gives_the_tokens_of_generate(tiny, decoder):
    options = {"max_new_tokens": 12, "temperature": 0.8}
    state = sj.init(decoder, PROMPTS, KEY, **options)
    assert state.output() == [[]] * 4

    @jax.jit
    def scan(decoder, state):
        return jax.lax.scan(lambda state, _: sj.step(decoder, state), state, length=12)

    state, infos = scan(decoder, state)
    results = sj.generate(tiny(), PROMPTS, draft=tiny(noise=0.05), k=4, seed=3, **options)
    assert state.output() == [r.tokens for r in results]
    assert [row[row >= 0].tolist() for row in infos.tokens.swapaxes(0, 1)] == state.output()
    assert_equal(sj.step(decoder, state)[0], state)  # every row has finished


def test_step_leaves_its_input_intact_and_repeats(decoder):
    state = sj.init(decoder, PROMPTS, KEY, temperature=1.0)
    before = jax.tree.map(np.array, state)
    first = sj.step(decoder, state)
    assert_equal(state, before)
    assert_equal(sj.step(decoder, state), first)


@pytest.mark.long(keep=1)
@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_equal_p_and_q_make_no_nan_at_any_step(table, backend):
    model = table([0.5, 0.5, 0.0], backend)
    with jax.disable_jit(), jax.debug_nans(True):  # under jit, only outputs would be checked
        results = sj.generate(
            model, [[0], [1]], draft=model, k=1, temperature=[0, 1], max_new_tokens=2
        )
    assert [r.stats.acceptance for r in results] == [1, 1]


def test_keys_may_be_raw_or_one_for_each_prompt(decoder):
    def key_of(prompts, key):
        return sj.init(decoder, prompts, key).key.tolist()

    keys = jax.random.split(KEY, 4)
    assert key_of(PROMPTS, jax.random.PRNGKey(3)) == key_of(PROMPTS, KEY)
    assert key_of(PROMPTS, keys)[2] == key_of(PROMPTS, keys[2])[0]
    with pytest.raises(ValueError, match="one for each of 4 prompts"):
        key_of(PROMPTS, keys[:3])
    with pytest.raises(TypeError, match="JAX key"):
        key_of(PROMPTS, 3)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    prompts=st.lists(
        st.lists(st.integers(0, 257), min_size=1, max_size=80), min_size=4, max_size=4
    ),
    budgets=st.lists(st.integers(0, 12), min_size=4, max_size=4),
    temperature=st.sampled_from([0.0, 0.5, 2.0]),
)
def test_after_every_round_the_cache_holds_all_but_the_frontier(
    decoder, prompts, budgets, temperature
):
    state = sj.init(decoder, prompts, KEY, max_new_tokens=budgets, temperature=temperature)
    while state.running.any():
        state, _ = sj.step(decoder, state)
        np.testing.assert_array_equal(state.cache.length, state.length - 1)
        for model, cache in (decoder.target, state.cache), (decoder.drafter.model, state.drafter):
            fresh = jax.jit(prefill)(model, state.tokens, cache.length)
            live = np.arange(256)[None, :] < np.asarray(cache.length)[:, None]
            for actual, expected in (cache.keys, fresh.keys), (cache.values, fresh.values):
                difference = np.asarray(actual - expected).transpose(0, 3, 1, 2, 4)
                np.testing.assert_allclose(difference[live], 0, atol=1e-4)
    assert list(map(len, state.output())) == budgets


def test_counters_move_past_the_draws_that_were_reached(table):
    wrong_after_5 = counting()
    wrong_after_5[5] = np.eye(16)[0]
    decoder = sj.Decoder(table(counting(), eos_token_id=12), draft=table(wrong_after_5), k=4)
    # All accepted; the first rejected; the third rejected; EOS at the second; no budget.
    state = sj.init(decoder, [[0], [5], [3], [10], [0]], KEY, max_new_tokens=[9, 9, 9, 9, 0])
    state, info = sj.step(decoder, state)
    assert info.accepted.tolist() == [4, 0, 2, 2, 0]
    assert state.counters.tolist() == [[4, 4, 1], [4, 1, 1], [4, 3, 1], [4, 2, 0], [0, 0, 0]]
    assert state.generation.tolist() == [1, 1, 1, 1, 0]


def test_a_uniform_of_zero_does_not_accept_the_impossible(monkeypatch):
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape, dtype: jnp.zeros(shape, dtype))
    stream = Stream(jnp.zeros((1, 2), "uint32"), jnp.zeros(1, "int32"), Purpose.ACCEPTANCE, "xla")
    assert stream.bernoulli(jnp.array([[0.0, 1e-30]])).tolist() == [[False, True]]


class Oracle(sj.Drafter):
    """Drafts the known text, but for a wrong token at each row's `mistake`."""

    text: jax.Array
    mistake: jax.Array

    def propose(self, state, context, stream):
        index = jnp.arange(context.k)[None, :]
        tokens = jnp.take_along_axis(self.text, context.length[:, None] + index, 1, mode="clip")
        tokens = jnp.where(index == self.mistake[:, None], -7, tokens)
        return sj.Draft(tokens, jnp.full(len(tokens), 99)), state


def known_text():
    return jnp.array([(p + g + [0] * 120)[:120] for p, g in zip(PROMPTS, GREEDY, strict=True)])


@pytest.mark.thorough
def test_rows_advance_by_different_amounts(tiny):
    drafter = Oracle(known_text(), mistake=jnp.array([0, 2, 4, 1]))
    results = sj.generate(tiny(), PROMPTS, draft=drafter, k=4, max_new_tokens=30)
    assert [r.tokens for r in results] == [row[:30] for row in GREEDY]
    assert [r.stats.rounds for r in results] == [30, 10, 6, 15]


class Forked(Oracle):
    """Two children at each of two depths, of which the second is right."""

    def propose(self, state, context, stream):
        right = super().propose(state, context, stream)[0].tokens
        tokens = jnp.stack([right[:, 0] ^ 1, right[:, 0], right[:, 1] ^ 1, right[:, 1]], axis=1)
        parents = jnp.tile(jnp.array([[-1, -1, 1, 1]]), (len(tokens), 1))
        return sj.Draft(tokens, context.limit, parents=parents), state


class GreedyWalk(sj.AcceptanceRule):
    trees = True

    def decide(self, scores, draft, acceptance, terminal):
        p = scores.p
        rows, best, k = jnp.arange(len(p)), p.argmax(axis=-1), draft.tokens.shape[1]
        drafted = jnp.arange(k)[None, :] < draft.count[:, None]
        path, accepted = [jnp.zeros(len(p), "int32")], 0
        for _ in range(k):
            here = path[-1][:, None]
            match = (
                drafted & (draft.parents + 1 == here) & (draft.tokens == best[rows[:, None], here])
            )
            path.append(jnp.where(match.any(axis=1), match.argmax(axis=1) + 1, path[-1]))
            accepted += match.any(axis=1)
        path = jnp.stack(path, axis=1)
        return sj.Decision(accepted, best[rows, path[:, -1]], draws=0 * path, path=path)


def test_a_tree_drafter_and_its_rule_need_no_change_to_the_round(tiny):
    drafter = Forked(known_text(), mistake=jnp.full(4, 9))
    results = sj.generate(tiny(), PROMPTS, draft=drafter, k=4, rule=GreedyWalk(), max_new_tokens=31)
    assert [r.tokens for r in results] == [row[:31] for row in GREEDY]
    assert {(r.stats.rounds, r.exact) for r in results} == {(11, False)}
    with pytest.raises(ValueError, match="verifies chains"):
        sj.generate(tiny(), PROMPTS, draft=drafter, k=4, rule="lenient")


def test_a_trees_mask_is_its_ancestry():
    rng = np.random.default_rng(0)
    trees = np.array([np.arange(17) - 1] + [random_parents(rng, 17) for _ in range(30)])
    draft = sj.Draft(0 * trees[:, 1:], np.full(31, 16), parents=trees[:, 1:] - 1)
    block = jax.jit(sj.Draft.block)(draft, np.zeros(31, int), np.ones(31, bool))
    expected = np.array([ancestry(parents) for parents in trees])
    assert_equal((block.visible, block.depth), (expected, expected.sum(axis=-1) - 1))


class SitsOut(ModelDrafter):
    until: int = struct.field(pytree_node=False, default=0)

    def propose(self, state, context, stream):
        limit = jnp.where(context.length < self.until, 0, context.limit)
        return super().propose(state, context.replace(limit=limit), stream)


@pytest.mark.thorough
def test_an_idle_draft_model_catches_up(tiny):
    results = sj.generate(tiny(), PROMPTS, draft=SitsOut(tiny(), until=12), k=4, max_new_tokens=30)
    assert [r.stats.acceptance for r in results] == [1, 1, 1, 1]


def test_a_drafters_wrong_shape_is_named(tiny):
    class Narrow(sj.Drafter):
        def propose(self, state, context, stream):
            return sj.Draft(jnp.zeros((1, 3), "int32"), context.limit), state

    with pytest.raises(ValueError, match=r"tokens of shape \(1, 3\), not \(1, 4\)"):
        sj.generate(tiny(), [1], draft=Narrow(), k=4)


def test_a_state_that_rows_would_share_is_refused(tiny):
    class Shared(ModelDrafter):
        def init(self, context):
            return jnp.zeros(())

    with pytest.raises(ValueError, match="first axis must be the batch"):
        sj.generate(tiny(), [1], draft=Shared(tiny()), k=4)


class Uncounted(sj.rules.TokenRule):
    """The token rule, which leaves the counting of its draws to the round."""

    def decide(self, scores, draft, acceptance, terminal):
        decision = super().decide(scores, draft, acceptance, terminal)
        return sj.Decision(decision.accepted, decision.token)


def test_a_rule_that_counts_no_draws_spends_one_for_each_possible_draft(table):
    model = table([0.2, 0.5, 0.3])
    decoder = sj.Decoder(model, draft=table([0.6, 0.35, 0.05]), k=3, rule=Uncounted())
    keys = jnp.stack([KEY] * 5)
    state = sj.init(decoder, [[0]] * 5, keys, temperature=1, max_new_tokens=[12, 7, 4, 2, 1])
    while state.running.any():
        state, _ = sj.step(decoder, state)
    assert_equal(state.counters[:, Purpose.ACCEPTANCE], 3 * state.generation)
    assert state.output() == [state.output()[0][:n] for n in (12, 7, 4, 2, 1)]


def test_a_round_halts_on_a_cache_that_another_checkpoint_filled(tiny, decoder):
    state = sj.init(decoder, PROMPTS, KEY)
    other = sj.Decoder(tiny(seed=9), draft=tiny(noise=0.05), k=4)
    halted, info = sj.step(other, state)
    assert not info.count.any() and (halted.status == sj.Status.STALE).all()
    assert sj.step(decoder.replace(target=tiny(seed=9)), state)[1].count.sum() == 0

    # Weights that were edited, or read under jit, are no reason to halt.
    edited = jax.tree.map(lambda leaf: leaf * 2 if leaf.ndim else leaf, decoder)
    unknown = state.replace(fingerprint=state.fingerprint.at[:, :3].set(0))
    assert sj.step(edited, state)[1].count.all() and sj.step(other, unknown)[1].count.all()
    with pytest.raises(sj.errors.AdapterMismatch):
        sj.Journal(edited, state)
