import concurrent.futures
import itertools
import threading

import jax
import numpy as np
import pytest

import specjax as sj
from specjax.persistence import transaction
from specjax.round import commit_cache
from tests.support.plug_ins import Penalty
from tests.support.tiers import thorough


def assert_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.fixture(scope="module", params=["replay_frontier", thorough("retained_frontier")])
def decoder(tiny, request):
    return sj.Decoder(
        tiny(), draft=tiny(noise=0.05), k=4, layout=request.param, processors=[Penalty()]
    )


@pytest.fixture
def journal(decoder):
    options = {"temperature": 1.0, "max_new_tokens": [14, 3, 0]}
    state = sj.init(decoder, ["one", "two", "three"], jax.random.key(1), **options)
    return sj.Journal(decoder, state, request_ids=["a", "b", "c"])


def finish(journal):
    while journal.run(f"round {len(journal.commits)}"):
        pass
    return journal


def test_transactions_give_the_states_of_step_and_a_record_that_adds_up(decoder, journal):
    state = first = journal.state
    while state.running.any():
        state, _ = sj.step(decoder, state)
    finish(journal)
    assert journal.state.output() == state.output()
    assert sj.Manifest.of(decoder, journal.state) == sj.Manifest.of(decoder, state)

    commits = [commit for commit in journal.commits if commit.request_id == "a"]
    assert {commit.request_id for commit in journal.commits} == {"a", "b"}
    assert [c.expected_generation for c in commits] == list(range(len(commits)))
    assert list(sum((c.emitted_token_ids for c in commits), ())) == state.output()[0]
    cached = state.tokens[0, first.cache.length[0] : state.length[0] - 1].tolist()
    assert list(sum((c.committed_kv_token_ids for c in commits), ())) == cached
    assert commits[0].manifest_digest == sj.Manifest.of(decoder, first)[0].digest
    assert any(commit.discarded_kv_token_ids for commit in commits)
    for earlier, later in itertools.pairwise(commits):
        assert earlier.rng_before != earlier.rng_after == later.rng_before
        assert earlier.processor_before_hash != earlier.processor_after_hash
        assert earlier.processor_after_hash == later.processor_before_hash


@pytest.mark.parametrize("fault", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("point", transaction.POINTS)
def test_a_fault_changes_nothing_and_the_retry_gives_the_same_tokens(
    decoder, journal, point, fault
):
    unharmed, reached = finish(sj.Journal(decoder, journal.state, request_ids=list("abc"))), []

    def hook(name):
        reached.append(name)
        if name == point:
            raise fault

    while journal.state.running.any():
        before, name = jax.tree.map(np.array, journal.state), f"round {len(journal.commits)}"
        attempt = journal.begin(name, hook=hook)
        with pytest.raises(fault):
            attempt.verify().decide().stage().publish()
        assert attempt.phase == "ABORTED" and reached[-1] == point
        assert_equal(journal.state, before)
        with pytest.raises(RuntimeError, match="is ABORTED"):
            attempt.publish()
        journal.run(name)
    assert journal.commits == unharmed.commits
    assert_equal(journal.state, unharmed.state)


@pytest.mark.parametrize("point", transaction.POINTS)
def test_an_abort_in_the_middle_of_a_phase_holds(journal, point):
    before = jax.tree.map(np.array, journal.state)
    attempt = journal.begin("r", hook=lambda name: name == point and attempt.abort())
    with pytest.raises(RuntimeError, match="is ABORTED"):
        attempt.verify().decide().stage().publish()
    assert_equal(journal.state, before)
    assert attempt.phase == "ABORTED" and journal.commits == [] and journal.run("r")


def test_a_state_that_another_target_filled_is_refused(tiny, decoder, journal, tmp_path):
    other = decoder.replace(target=tiny(seed=9))
    with pytest.raises(sj.errors.TargetRevisionMismatch):
        sj.Journal(other, journal.state)
    with pytest.raises(sj.errors.TargetRevisionMismatch):
        sj.save(tmp_path, other, journal.state)
    with pytest.raises(TypeError, match="decoder must be a Decoder, not a State"):
        sj.save(tmp_path, journal.state, decoder)
    with pytest.raises(TypeError, match="state must be a State"):
        sj.save(tmp_path, decoder, journal)


def test_phases_come_in_order_and_only_publishing_shows(journal):
    first, points = journal.state, []
    attempt = journal.begin("r", hook=points.append)
    with pytest.raises(RuntimeError, match="is READY, and only a DECIDED round can become STAGED"):
        attempt.stage()
    phases = [move().phase for move in (attempt.verify, attempt.decide, attempt.stage)]
    assert phases == ["VERIFIED", "DECIDED", "STAGED"] and journal.state is first
    assert attempt.publish() == journal.commits and attempt.phase == "PUBLISHED"
    assert points == ["verified", "decided", "cache_staged", "output_staged", "publishing"]
    with pytest.raises(RuntimeError, match="cannot be taken back"):
        attempt.abort()


def test_of_commits_on_one_generation_exactly_one_wins(journal):
    barrier = threading.Barrier(4)

    def together(point):
        return point == "publishing" and barrier.wait(60)

    attempts = [journal.begin(name, hook=together).verify().decide().stage() for name in "wxyz"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        errors = [future.exception() for future in [pool.submit(a.publish) for a in attempts]]
    assert sorted(type(e).__name__ for e in errors) == ["NoneType"] + ["StaleGeneration"] * 3
    assert sorted(a.phase for a in attempts) == ["ABORTED"] * 3 + ["PUBLISHED"]
    assert journal.commits == attempts[errors.index(None)].commits
    assert journal.state.generation.tolist() == [1, 1, 0]


def test_a_repeated_round_id_publishes_once(journal, monkeypatch):
    twin = journal.begin("r").verify().decide().stage()
    first, _, state = journal.run("r"), journal.run("s"), journal.state
    monkeypatch.setattr(transaction, "program_of", None)  # nothing is dispatched from here on
    assert journal.run("r") == twin.publish() == twin.publish() == first
    assert journal.state is state


def test_a_zero_budget_dispatches_no_round(decoder, monkeypatch):
    state = sj.init(decoder, ["one", "two", "three"], jax.random.key(1), max_new_tokens=0)
    monkeypatch.setattr(transaction, "program_of", None)
    journal = sj.Journal(decoder, state)
    assert journal.run("r") == [] and journal.state is state


def test_a_successor_that_does_not_follow_is_never_published(journal, monkeypatch):
    first = journal.state
    real = transaction.program_of

    def program_of(stage):
        return (lambda _, state, *rest: state) if stage.function is commit_cache else real(stage)

    monkeypatch.setattr(transaction, "program_of", program_of)
    with pytest.raises(sj.errors.CacheLengthMismatch):
        journal.run("r")
    assert journal.state is first


def test_nan_logits_abort_the_round(decoder, journal):
    broken = sj.Journal(decoder.replace(processors=(Penalty(np.nan),)), journal.state)
    with pytest.raises(FloatingPointError):
        broken.run("r")
    assert broken.state is journal.state


def test_bad_ids_are_refused(decoder, journal):
    for names in "abc", ["a", "b"], ["a", "a", "b"]:
        with pytest.raises(ValueError, match="3 different strings"):
            sj.Journal(decoder, journal.state, request_ids=names)
    with pytest.raises(TypeError, match="must be a string"):
        journal.begin(1)
