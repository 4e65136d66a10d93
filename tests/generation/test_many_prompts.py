"""Refilling rows, several samples, and long inputs."""

import gc
import io
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich.console

import specjax as sj
from specjax.batch import scheduler
from specjax.cli import main
from specjax.generation.run import Run
from specjax.sampling.settings import Request
from tests.support.checkpoints import counting, llama, write, write_table

KEY = jax.random.key(0)


@pytest.fixture
def calls(monkeypatch):
    names, call = [], scheduler.Programs.call
    monkeypatch.setattr(
        scheduler.Programs, "call", lambda *a: names.append(a[1].__name__) or call(*a)
    )
    return names


def test_a_hundred_mixed_prompts_give_the_same_tokens_at_any_batch_size(tiny):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(258, size=size).tolist() for size in rng.integers(1, 128, 100)]
    options = {"draft": tiny(noise=0.05), "k": 4, "max_new_tokens": rng.integers(0, 30, 100)}
    options |= {"temperature": [0, 1] * 50, "n": [1] * 99 + [3]}
    one, eight = (sj.generate(tiny(), prompts, batch_size=size, **options) for size in (1, 8))
    assert one == eight and [r.manifest for r in one] == [r.manifest for r in eight]
    assert [list(r.manifest.prefix) for r in eight] == prompts + prompts[-1:] * 2


@pytest.fixture(scope="module")
def counter(table):
    return table(counting(), max_position_embeddings=600)


def test_a_finished_row_is_refilled_while_the_others_go_on(counter):
    requests = [Request([i], max_new_tokens=n) for i, n in enumerate([20, 2, 0, 3, 4, 30])]
    updates = Run(sj.Decoder(counter), requests, batch_size=2)
    assert [update.index for update in updates if update.result] == [1, 2, 3, 4, 0, 5]


class NotFromThePrompt(sj.LogitsProcessor):
    """Its state is as long as the cache, and zeros in it would ban token 0."""

    def init(self, context):
        return jnp.where(context.policy.history.since(0 * context.length), context.tokens, -1)

    def process(self, state, logits):
        return jnp.where(jax.nn.one_hot(state, 16).any(axis=1), -jnp.inf, logits)


def test_the_cache_grows_for_a_long_prompt_beside_a_running_row(counter):
    options = {"max_new_tokens": [15, 1, 2, 5], "n": [1, 1, 2, 1], "batch_size": 2}
    prompts, processors = [[1], [1], [2] * 300, [3]], [NotFromThePrompt()]
    results = sj.generate(counter, prompts, processors=processors, **options)
    starts = zip([1, 1, 2, 2, 3], [15, 1, 2, 2, 5], strict=True)
    assert [r.tokens for r in results] == [[(s + 1 + i) % 16 for i in range(n)] for s, n in starts]


class PaddedWithOnes(sj.Drafter):
    """Drafts well only while its state, which is as long as the cache, holds ones alone."""

    def init(self, context):
        return jnp.ones_like(context.tokens)

    def propose(self, state, context, stream):
        right = (context.policy.history.last + 1) % 16
        return sj.Draft(jnp.where(state.all(axis=1), right, -1)[:, None], context.limit), state

    def grow(self, state, like):
        return jnp.ones(like.shape, like.dtype)


@pytest.mark.thorough
def test_a_drafter_grows_its_own_state_even_inside_another(counter):
    (result,) = sj.generate(counter, [0], draft=[PaddedWithOnes()] * 2, k=1, max_new_tokens=300)
    assert (len(result.tokens), result.stats.acceptance) == (300, 1)


def test_rollout_refills_its_rows_and_gives_what_generate_does(table, calls):
    model, prompts = table([0.1, 0.2, 0.3, 0.4]), [[i % 4] for i in range(6)]
    options = {"max_new_tokens": [20, 2, 0, 3, 4, 9], "n": [1, 2, 1, 1, 1, 1], "temperature": 1.0}
    options |= {"batch_size": 2}
    found = sj.rollout(model, prompts, **options)
    assert calls.count("start") == 6 and "place_rows" in calls
    results = sj.generate(model, prompts, logprobs=True, **options)
    assert found.output() == [result.tokens for result in results]
    for logprobs, mask, result in zip(
        *jax.device_get((found.logprobs, found.mask)), results, strict=True
    ):
        assert logprobs[mask].tolist() == pytest.approx(result.logprobs)
        assert not logprobs[~mask].any()


def test_a_rollout_with_a_row_for_each_prompt_takes_three_calls(table, calls):
    found = sj.rollout(table([0.1, 0.2, 0.3, 0.4]), [[0]] * 7, max_new_tokens=3)
    assert calls == ["start", "loop", "_as_rollouts"] and found.output() == [[3] * 3] * 7


def test_an_error_that_is_kept_holds_no_cache(table):
    model = table([np.nan] * 4)
    with pytest.raises(FloatingPointError, match="prompt 1") as kept:
        sj.rollout(model, [[0]] * 7, max_new_tokens=3, batch_size=2)
    frames = [entry.locals for entry in kept.traceback if "scheduler" in entry.locals]
    assert [(f["scheduler"].state, f["scheduler"]._waiting) for f in frames] == [(None, None)]


def test_samples_share_one_prefill_and_are_independent(tiny, calls):
    options = {"draft": tiny(noise=0.05), "k": 4, "temperature": 1.0, "max_new_tokens": 12}
    results = sj.generate(tiny(), ["one", "two"], n=10, **options)
    assert calls.count("start") == 2 and len({tuple(r.tokens) for r in results}) == 20
    assert results[::10] == sj.generate(tiny(), ["one", "two"], batch_size=1, **options)
    assert results[0].logprobs is None


@pytest.mark.thorough
def test_work_grows_with_the_prompts_and_memory_does_not(counter, calls):
    def peak(count):
        requests = [Request([0], max_new_tokens=1 + i % 5) for i in range(count)]
        run = Run(sj.Decoder(counter), requests, batch_size=2)
        gc.collect()
        calls.clear()
        return max(sum(array.nbytes for array in jax.live_arrays()) for _ in run), len(calls)

    (few_bytes, few_calls), (many_bytes, many_calls) = peak(10), peak(100)
    assert many_bytes <= few_bytes and many_calls <= 11 * few_calls


@pytest.mark.thorough
def test_admit_gives_a_prompt_the_tokens_of_init_and_leaves_the_rest(tiny):
    decoder = sj.Decoder(tiny(), draft=tiny(noise=0.05), k=4)

    def finish(state):
        while state.running.any():
            state, _ = sj.step(decoder, state)
        return state.output()

    options = {"temperature": 1.0, "top_k": 20}
    state = sj.init(decoder, ["a", "b"], KEY, max_new_tokens=[9, 1], **options)
    state, _ = sj.step(decoder, state)
    refilled = sj.admit(decoder, state, 1, "c", KEY, max_new_tokens=7, **options)
    alone = sj.init(decoder, ["c", "c"], KEY, max_new_tokens=7, **options)
    assert finish(refilled) == [finish(state)[0], finish(alone)[0]]
    with pytest.raises(ValueError, match="row 0 is still running"):
        sj.admit(decoder, state, 0, "c", KEY)
    with pytest.raises(ValueError, match="no room for this logit_bias"):
        sj.admit(decoder, state, 1, "c", KEY, logit_bias={1: 2})


@pytest.mark.thorough
def test_a_prompt_of_8000_tokens_runs_and_a_longer_one_is_refused_unread(tmp_path, monkeypatch):
    model = sj.load(write(tmp_path, llama(max_position_embeddings=8192, num_hidden_layers=1)))
    (result,) = sj.generate(model, [i % 250 for i in range(8000)], max_new_tokens=3)
    assert len(result.tokens) == 3
    monkeypatch.setattr(model.card.tokenizer, "encode", None)
    with pytest.raises(ValueError, match="10,000,000 characters cannot fit"):
        sj.generate(model, "x" * 10**7)


def test_a_terminal_gets_a_progress_bar_and_a_log_does_not(counter, monkeypatch, capsys):
    sj.generate(counter, [[0], [1]], max_new_tokens=2)
    assert "generating" not in capsys.readouterr().err
    terminal = rich.console.Console(file=io.StringIO(), force_terminal=True, _environ={})
    monkeypatch.setattr(rich.console, "Console", lambda **_: terminal)
    sj.generate(counter, [[0], [1]], max_new_tokens=2)
    assert "2/2" in terminal.file.getvalue()


@pytest.mark.thorough
def test_the_command_writes_results_as_they_come_and_keeps_them_when_interrupted(
    tmp_path, capsys, monkeypatch
):
    target = write_table(tmp_path / "m", counting(258))
    (tmp_path / "p.csv").write_text("id;Prompt\n1;x\n2;a\n3;v\n4;" + "a" * 40)
    command = ["generate", "--target", str(target), "--prompts", str(tmp_path / "p.csv")]
    assert main(command) == 1 and "p.csv, line 5: the prompt is too long" in capsys.readouterr().err

    (tmp_path / "p.csv").write_text("id;Prompt\n1;x\n2;a\n3;v\n")
    call, written = scheduler.Programs.call, []

    def interrupt_the_third_loop(programs, function, *rest):
        if function is scheduler.loop:
            written.append(capsys.readouterr().out)
        if len(written) == 3:
            raise KeyboardInterrupt
        return call(programs, function, *rest)

    monkeypatch.setattr(scheduler.Programs, "call", interrupt_the_third_loop)
    monkeypatch.setattr("os._exit", lambda status: None)
    main([*command, "--json", "--logprobs", "--stop", "z", "--logit-bias", '{"0": -1}'])
    records = [json.loads(out) for out in (written[1], capsys.readouterr().out)]
    assert [(r["prompt_index"], r["text"], len(r["logprobs"])) for r in records] == [
        (0, "y", 2),
        (2, "wxy", 4),
    ]


def test_ctrl_c_keeps_the_results_that_had_finished(counter, monkeypatch):
    advance = Run.advance

    def advance_once(run, rounds):
        monkeypatch.setattr(Run, "advance", mock.Mock(side_effect=KeyboardInterrupt))
        return advance(run, rounds)

    monkeypatch.setattr(Run, "advance", advance_once)
    with pytest.raises(KeyboardInterrupt) as caught:
        sj.generate(counter, [[0], [1]], max_new_tokens=[9, 2])
    assert [result and result.tokens for result in caught.value.results] == [None, [2, 3]]


def test_no_seed_gives_fresh_samples_that_the_manifest_can_repeat(tiny):
    def sample(seed):
        return sj.generate(tiny(), ["a", "b"], temperature=9.0, max_new_tokens=12, seed=seed)

    first, second, mixed = sample(None), sample(None), sample([None, 3])
    assert first[0].tokens != second[0].tokens and mixed[1].manifest.seed == 3
    stored = sj.Manifest.from_dict(first[1].manifest.to_dict())
    assert sample(stored.seed) == first
    assert sample([result.manifest.seed for result in mixed]) == mixed
