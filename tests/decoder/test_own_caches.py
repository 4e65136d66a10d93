"""Caches that the engine knows only by what they answer: a recurrent one, and nested ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import specjax as sj
from specjax.checker.harness import Harness
from specjax.checker.invariants import check_state
from specjax.checker.recurrent_toy import RecurrentToy
from specjax.checker.toy import toy_pair, with_other_tokenizer
from specjax.drafters import CrossTokenizer
from specjax.round import propose
from specjax.sampling.settings import Request
from specjax_models import BaseCache
from specjax_models.contract import cache as caches
from specjax_models.nn.per_device import specs_of
from tests.golden.saved import finish
from tests.support.plug_ins import Repeat
from tests.support.recurrent import VOCAB, Recurrent
from tests.support.tiers import thorough

TARGET, DRAFT = Recurrent.random(), Recurrent.random(noise=0.1)
PROMPTS = [np.random.RandomState(n).randint(VOCAB, size=n).tolist() for n in (240, 1, 70)]
EXPECTED = [TARGET.greedy(prompt, 30) for prompt in PROMPTS]


@pytest.mark.long(keep=1)
@pytest.mark.parametrize(
    "options",
    [
        thorough({"draft": DRAFT, "k": 4}),
        thorough({"draft": DRAFT, "tree": [2, 2], "layout": "retained_frontier"}),
        thorough({"draft": "early-exit:1", "k": 2, "layout": "retained_frontier"}),
    ],
)
def test_a_recurrent_model_speculates_grows_and_is_refilled(options):
    results = sj.generate(TARGET, PROMPTS, max_new_tokens=30, batch_size=2, **options)
    assert [result.tokens for result in results] == EXPECTED
    assert 0 < np.mean([result.stats.acceptance for result in results]) < 1


@pytest.mark.long(keep=1)
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("draft", "layout", "lag"),
    [
        (DRAFT, "replay_frontier", 0),
        (CrossTokenizer(DRAFT), "replay_frontier", 8),
        ("early-exit:1", "retained_frontier", 0),
    ],
    ids=["model", "cross-tokenizer", "early exit"],
)
def test_a_recurrent_draft_keeps_its_state_when_drafts_are_rejected(draft, layout, lag):
    """Its drafts are those of the draft model alone, and it never starts again."""
    decoder, rejected = sj.Decoder(TARGET, draft=draft, k=3, layout=layout), 0
    alone = functools.partial(TARGET.greedy, layers=1) if isinstance(draft, str) else DRAFT.greedy
    state = sj.init(decoder, PROMPTS[2], jax.random.key(0), max_new_tokens=30)
    for _ in range(6):
        text = state.tokens[0, : state.length[0]].tolist()
        drafts = jax.jit(propose)(decoder, state)[1].tokens
        assert drafts[0].tolist() == alone(text, 3)
        state, info = sj.step(decoder, state)
        assert getattr(state.drafter, "cache", state.drafter).length[0] == len(text) - lag
        rejected += int(info.rejected[0])
    assert rejected


@pytest.mark.thorough
@pytest.mark.long(keep=0)
def test_a_recurrent_draft_does_not_start_again_when_its_last_tokens_are_encoded_anew():
    """The draft's tokenizer merges "a" and "b", which the text often ends between."""
    target, draft = toy_pair(np.random.default_rng(0), 3, [0], 90, zeros=False, kind=RecurrentToy)
    decoder = sj.Decoder(target, draft=with_other_tokenizer(draft), k=2)
    options = {"temperature": 1.0, "max_new_tokens": 40, "min_new_tokens": 40}
    state, changed = sj.init(decoder, [[0, 1, 1, 0] * 6] * 8, jax.random.key(0), **options), 0
    for _ in range(10):
        before, state = state.drafter, sj.step(decoder, state)[0]
        assert (state.drafter.cache.length >= np.maximum(before.cache.length, 1)).all()
        at = np.arange(8), before.text.length - 1
        changed += (state.drafter.text.tokens[at] != before.text.tokens[at]).sum()
    assert changed


class Scribbler(Repeat):
    """It commits its drafts to the target's cache, and takes them back as if they were slots."""

    def propose(self, state, context, stream):
        draft, state = super().propose(state, context, stream)
        target, length = context.target, context.cache.length
        _, cache = target.extend(context.cache, sj.Block.chain(draft.tokens, draft.count))
        cache = target.commit(target.commit(cache, length + draft.count), length)
        return draft.replace(cache=cache), state


class ModestScribbler(Scribbler):
    needs_whole_cache = False


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("drafter", [Scribbler, ModestScribbler])
def test_a_drafter_that_goes_back_in_the_targets_cache_cannot_spoil_a_recurrent_state(drafter):
    (result,) = sj.generate(TARGET, PROMPTS[2], draft=drafter(), k=2, max_new_tokens=30)
    assert result.tokens == EXPECTED[2] and result.stats.proposed


@pytest.mark.thorough
def test_a_recurrent_state_is_admitted_saved_and_resumed(tmp_path):
    decoder, key = sj.Decoder(TARGET, draft=DRAFT, k=4), jax.random.key(0)
    state = sj.step(decoder, sj.init(decoder, PROMPTS[1:], key, max_new_tokens=[0, 30]))[0]
    state = sj.admit(decoder, state, 0, PROMPTS[0], key, max_new_tokens=30)
    sj.save(tmp_path, decoder, sj.step(decoder, state)[0])
    assert finish(decoder, sj.resume(tmp_path, decoder)) == EXPECTED[::2]


class KeepsOneTooMany(Recurrent):
    """After a draft, it applies the first rejected token too."""

    def commit(self, cache, length, path=None):
        extra = (length > cache.length) & (cache.length > 0)
        return super().commit(cache, length + extra, path).replace(length=length)


@pytest.mark.thorough
def test_the_checker_examines_a_recurrent_state():
    def finding(target):
        requests = [Request([1, 2, 3], 2, 8, temperature=1.0)]
        harness = Harness(sj.Decoder(target, draft=DRAFT, k=2), sj.step, requests, 8)
        return check_state(harness, np.random.default_rng(0))

    assert sj.check(model=TARGET, quiet=True).passed
    assert finding(TARGET).status == "passed"
    assert "the cache's state is not" in finding(KeepsOneTooMany.random()).summary


class Odd(BaseCache):
    """It leaves a mark of each operation."""

    marks: jax.Array

    def take(self, rows):
        return Odd(self.marks[rows] + 1)

    def place(self, rows, new):
        return Odd(self.marks.at[rows].add(new.marks))

    def grow(self, like):
        return Odd(jnp.full(like.marks.shape, 7))

    def nbytes(self):
        return 1000

    def split_axes(self):
        return [1]

    def to_saved(self, arrays):
        return {"other": arrays["marks"]}

    def from_saved(self, arrays):
        return {"marks": arrays["other"]}


class Outer(BaseCache):
    inner: Odd
    plain: jax.Array


def test_a_nested_cache_answers_for_itself_and_other_leaves_get_the_defaults():
    def tree(marks, plain):
        return {"own": Outer(Odd(jnp.array(marks)), jnp.array(plain)), "rest": jnp.array(plain)}

    def assert_same(a, b):
        jax.tree.map(np.testing.assert_array_equal, a, b)

    both, rows = tree([[1], [2]], [[3], [4]]), jnp.array([1])
    assert_same(one := caches.take_rows(both, rows), tree([[3]], [[4]]))
    assert_same(caches.place_rows(both, rows - 1, one), tree([[4], [2]], [[4], [4]]))
    larger = tree([[7, 7], [7, 7]], [[3, 0], [4, 0]])
    assert_same(caches.grow_like(both, jax.eval_shape(lambda: larger)), larger)
    assert caches.bytes_of(both) == 1000 + 8 + 8
    assert specs_of(both, "data") == [P("data", "model"), P("data"), P("data")]
    arrays = {"own.inner.marks": 1, "own.plain": 2, "rest": 3}
    assert (saved := caches.to_saved(both, arrays)).keys() - arrays.keys() == {"own.inner.other"}
    assert caches.from_saved(both, saved) == arrays
