"""The faults that serving engines have had with recurrent state, each looked for in a tiny hybrid.

Acceptance can look healthy while the state is wrong. So after every round the state is compared
with a fresh prefill of the text, and at the end the tokens with transformers' plain decoding.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from experiments import failure_lab
from specjax.batch.loop import AcceptanceLog, loop
from specjax.checker.harness import Harness
from specjax.checker.invariants import check_state
from specjax.checker.subject import Resting
from specjax.sampling.settings import Request
from specjax_models import prefill
from tests.mesh.meshes import mesh_of
from tests.support import families
from tests.support.families import NEW_TOKENS, PROMPTS

HYBRID, K, ROWS = "qwen3_5_text", 4, len(PROMPTS)
PLAIN = families.recorded(HYBRID)["greedy"]
KEY = jax.random.key(0)
_prefill = jax.jit(prefill)


class Scripted(sj.Drafter):
    """It proposes `count` drafts in each row, of which the first `right` are those of `outputs`."""

    outputs: np.ndarray
    count: np.ndarray
    right: np.ndarray

    def propose(self, state, context, stream):
        index = jnp.arange(context.k)[None, :]
        at = (context.length - context.prompt_length)[:, None] + index
        tokens = jnp.take_along_axis(self.outputs, at, axis=1, mode="clip")
        return sj.Draft((tokens + (index >= self.right[:, None])) % 256, self.count), state


class Run:
    """A batch of `PROMPTS`, in which a test says what each round proposes and accepts."""

    def __init__(self, target, layout, **options):
        self.target, self.layout, self.outputs = target, layout, np.array(PLAIN)
        options = {"max_new_tokens": NEW_TOKENS} | options
        self.state = sj.init(self.decoder(), PROMPTS, KEY, **options)

    def decoder(self, count=K, right=K):
        script = Scripted(self.outputs, *(np.full(ROWS, x, np.int32) for x in (count, right)))
        return sj.Decoder(self.target, draft=script, k=K, layout=self.layout)

    def round(self, count=K, right=K):
        """Runs one round, checks the state, and returns how many drafts each row accepted."""
        self.state, info = sj.step(self.decoder(count, right), self.state)
        is_fed = self.state.running & (self.layout == "retained_frontier")
        np.testing.assert_array_equal(self.state.cache.length, self.state.length - 1 + is_fed)
        assert_fresh(self.target, self.state.cache, self.state.tokens)
        return info.accepted.tolist()

    def finish(self):
        while self.state.running.any():
            self.round(right=2)
        return self.state.output()


def assert_fresh(model, cache, text):
    """Asserts that the recurrent state and the convolution's tail are those of a prefill."""
    own, fresh = (c.part("recurrent") for c in (cache, _prefill(model, text, cache.length)))
    for found, expected in (own.state, fresh.state), (own.tail, fresh.tail):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * abs(expected).max())


@pytest.fixture(
    params=["replay_frontier", pytest.param("retained_frontier", marks=pytest.mark.thorough)]
)
def start(request, tiny):
    return lambda **options: Run(tiny(HYBRID), request.param, **options)


def test_a_round_without_drafts_after_each_number_of_accepted_ones(start):
    run = start()
    for right in [1, 2, 3, 4], [4, 3, 2, 1]:
        assert run.round(right=right) == right
        assert run.round(count=0) == [0] * ROWS
    assert run.finish() == PLAIN


def test_rows_that_propose_and_accept_different_counts(start):
    run, rng = start(), np.random.default_rng(0)
    for _ in range(4):
        count, right = rng.permutation(K + 1)[:ROWS], rng.integers(K + 1, size=ROWS)
        assert run.round(count, right) == np.minimum(count, right).tolist()
    assert run.finish() == PLAIN


def test_rounds_that_reject_everything(start):
    run = start()
    assert [run.round(right=0) for _ in range(NEW_TOKENS)] == [[0] * ROWS] * NEW_TOKENS
    assert run.state.output() == PLAIN


@pytest.mark.thorough
@pytest.mark.long(keep=1)
def test_a_row_that_gets_a_new_prompt_keeps_nothing_of_the_old_one(start):
    run = start(max_new_tokens=[NEW_TOKENS, NEW_TOKENS, NEW_TOKENS, 2])
    run.round(right=1)
    run.state = sj.admit(run.decoder(), run.state, 3, PROMPTS[0], KEY, max_new_tokens=NEW_TOKENS)
    run.outputs[3] = PLAIN[0]
    assert run.finish() == [*PLAIN[:3], PLAIN[0]]


@pytest.mark.thorough
@pytest.mark.long(keep=1)
def test_a_state_that_is_saved_after_a_rejection_and_a_stop_in_mid_block(start, tmp_path):
    """Row 1 stops at a token, and row 2 at its budget, with accepted drafts after both."""
    stop = PLAIN[1][1]
    assert stop != PLAIN[1][0]
    run = start(
        max_new_tokens=[NEW_TOKENS, NEW_TOKENS, 2, NEW_TOKENS], stop_token_ids=[[], [stop], [], []]
    )
    run.round(right=[0, K, K, 2])
    assert [len(output) for output in run.state.output()] == [1, 2, 2, 3]
    sj.save(tmp_path, run.decoder(), run.state)
    run.state = sj.resume(tmp_path, run.decoder())
    assert run.finish() == [PLAIN[0], PLAIN[1][:2], PLAIN[2][:2], PLAIN[3]]


@pytest.mark.thorough
@pytest.mark.long(keep=0)
@pytest.mark.parametrize("mesh", [None, "2x2"])
def test_samples_that_share_a_prefill_hold_no_other_samples_drafts(tiny, mesh):
    """Later samples of a prompt start from its prefill after the first have had rejections."""
    on = {"mesh": mesh_of(mesh)} if mesh else {}
    options = {"draft": tiny(HYBRID, noise=0.06, **on), "k": 3, "max_new_tokens": NEW_TOKENS}
    rollouts = sj.rollout(tiny(HYBRID, **on), PROMPTS[2:], n=3, batch_size=2, **options)
    assert rollouts.output() == [output for output in PLAIN[2:] for _ in range(3)]
    assert (rollouts.accepted > 0).all() and (rollouts.accepted < rollouts.tested).all()


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("shape", [{"k": Resting(3)}, {"tree": [2, 2]}], ids=["chain", "tree"])
def test_a_hybrid_draft_holds_the_published_text_and_never_starts_again(tiny, shape):
    draft = tiny(HYBRID, noise=0.06)
    decoder = sj.Decoder(tiny(HYBRID), draft=draft, **shape)
    state = sj.init(decoder, PROMPTS, KEY, max_new_tokens=NEW_TOKENS)
    while state.running.any():
        before, (state, info) = state, sj.step(decoder, state)
        read = np.where(info.proposed > 0, before.length, before.drafter.length)
        np.testing.assert_array_equal(state.drafter.length, read)
        assert_fresh(draft, state.drafter, state.tokens)
        assert_fresh(decoder.target, state.cache, state.tokens)
    assert state.output() == PLAIN


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize(
    "step",
    [failure_lab.stale_in_every_round, failure_lab.stale_without_drafts, sj.step],
    ids=["stale", "stale without drafts", "sound"],
)
def test_the_state_check_finds_a_stale_state_that_acceptance_hides(tiny, step):
    """The target drafts for itself with all its layers, so every draft is accepted."""
    decoder = sj.Decoder(tiny(HYBRID), draft="early-exit:4", k=Resting(3))
    requests = [Request(prompt, 3, 9) for prompt in PROMPTS]
    harness, rng = Harness(decoder, jax.jit(step), requests, ROWS), np.random.default_rng(0)
    last, finding = harness.finish(harness.initial), check_state(harness, rng)
    assert last.tally.accepted.sum() == last.tally.tested.sum() > 0
    assert (last.output() == [output[:9] for output in PLAIN]) == (step is sj.step)
    assert finding.status == ("passed" if step is sj.step else "failed"), finding.summary
    assert step is sj.step or "recurrent.state, parts.recurrent.tail is not" in finding.summary


@pytest.mark.thorough
@pytest.mark.long(keep=0)
def test_no_state_goes_through_the_host(tiny):
    decoder = sj.Decoder(tiny(HYBRID), draft=tiny(HYBRID, noise=0.06), k=Resting(3))
    state = sj.init(decoder, PROMPTS, KEY, max_new_tokens=NEW_TOKENS)
    program = loop.lower(decoder, state, AcceptanceLog(), np.int32(0), np.int32(0)).as_text()
    for word in "callback", "infeed", "outfeed", "stablehlo.send", "stablehlo.recv", "_host":
        assert word not in program
    decoder = jax.device_put(decoder)
    with jax.transfer_guard("disallow_explicit"):
        jax.block_until_ready(sj.step(decoder, state))
