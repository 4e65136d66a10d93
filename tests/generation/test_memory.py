"""Runs under a memory plan: what they really hold, what they compile, and the tokens they give."""

import gc
from unittest import mock

import jax
import numpy as np
import pytest

import specjax as sj
from specjax.batch.planning import Planner
from specjax.batch.programs import Programs
from specjax.cli import main
from specjax.generation.run import Run
from specjax.sampling.settings import Request
from specjax_models.devices import backends
from tests.support.checkpoints import counting, llama, write, write_table

NARROW = llama(max_position_embeddings=8192, num_hidden_layers=1, num_attention_heads=2)
HOT = {"temperature": 1.0, "progress": False}


@pytest.fixture(scope="module")
def narrow_folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("narrow"), NARROW)


@pytest.fixture(scope="module")
def narrow(narrow_folder):
    return sj.load(narrow_folder, progress=False)


@pytest.fixture(scope="module")
def as_on_a_gpu(narrow_folder):
    """The same model, which follows an accelerator's policies on this machine's device."""
    with mock.patch.object(backends, "_platform", lambda _: "gpu"):
        return sj.load(narrow_folder, backend="xla", progress=False)


@pytest.fixture
def calls(monkeypatch):
    """Lists each program's name, the shape of its rows, and the bytes alive once it has run."""
    seen, call = [], Programs.call

    def listed(programs, function, rows, *rest):
        shape, result = rows.tokens.shape, call(programs, function, rows, *rest)
        seen.append((function.__name__, shape, live_bytes()))
        return result

    monkeypatch.setattr(Programs, "call", listed)
    return seen


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def loops(calls):
    return {shape for name, shape, _ in calls if name == "loop"}


def prompts_of(*lengths):
    return [np.random.default_rng(i).integers(250, size=n).tolist() for i, n in enumerate(lengths)]


def planned_peak(model, prompts, rows, budget, **options):
    requests = [Request(prompt, max_new_tokens=budget) for prompt in prompts]
    planner = Planner(sj.Decoder(model), requests, rows, None, **options)
    return max(planner.footprint(batch.shape).peak for batch in planner.plan())


def test_what_cannot_fit_is_refused_before_anything_runs(narrow, calls, monkeypatch):
    monkeypatch.setenv("SPECJAX_MEMORY", "1.5e6")
    sizes = r"would need [\d.]+ MB \(weights [\d.]+ kB, caches 2\.39 MB, .*has 1\.50 MB"
    with pytest.raises(sj.errors.OutOfMemory, match=f"prompt 2 alone, with 5,000 tokens.*{sizes}"):
        sj.generate(narrow, prompts_of(3, 5000))
    with pytest.raises(MemoryError, match=f"a state of 1 x 8,192 slots.*{sizes}"):
        sj.init(sj.Decoder(narrow), [1], jax.random.key(0), max_new_tokens=5000)
    assert calls == []


@pytest.mark.thorough
def test_a_rollout_an_admission_and_the_command_are_refused_too(
    narrow, monkeypatch, tmp_path, capsys
):
    decoder, key = sj.Decoder(narrow), jax.random.key(0)
    state = sj.init(decoder, [1], key, max_new_tokens=0)
    monkeypatch.setenv("SPECJAX_MEMORY", "1.5e6")
    with pytest.raises(sj.errors.OutOfMemory, match="lower max_new_tokens"):
        sj.rollout(narrow, [1], max_new_tokens=8000)
    with pytest.raises(sj.errors.OutOfMemory, match="1 x 8,192 slots"):
        sj.admit(decoder, state, 0, [1], key, max_new_tokens=8000)
    monkeypatch.setenv("SPECJAX_MEMORY", "1")
    target = write_table(tmp_path, counting(258))
    assert main(["generate", "--target", str(target), "--prompt", "a"]) == 1
    assert "specjax: error: not enough memory for prompt 1 alone" in capsys.readouterr().err


@pytest.mark.thorough
def test_a_long_prompt_among_short_ones_takes_little_more_than_alone(narrow, calls):
    def run(prompts):
        gc.collect()
        calls.clear()
        before, options = live_bytes(), {"max_new_tokens": 4, "seed": [1] * len(prompts)}
        results = sj.generate(narrow, prompts, **options, **HOT)
        return results, max(size for *_, size in calls) - before

    prompts = prompts_of(9, 30, 4000, *[20] * 8)
    (long, alone), (mixed, among) = run(prompts[2:3]), run(prompts)
    assert alone > 4000 * 288 and among <= 1.5 * alone  # a slot has 288 bytes
    assert planned_peak(narrow, prompts, 8, 4) <= 1.5 * planned_peak(narrow, prompts[2:3], 8, 4)
    assert among <= planned_peak(narrow, prompts, 8, 4)
    assert [list(result.manifest.prefix) for result in mixed] == prompts
    assert mixed[2:3] == long and mixed[:2] + mixed[3:] == run(prompts[:2] + prompts[3:])[0]


@pytest.mark.thorough
def test_fewer_rows_run_where_memory_is_short_and_give_the_same_results(narrow, calls, monkeypatch):
    prompts, options = prompts_of(*[9] * 12), {"draft": "lookup", "max_new_tokens": 20, **HOT}
    expected = sj.generate(narrow, prompts, **options)
    assert loops(calls) == {(8, 256)}
    calls.clear()
    monkeypatch.setenv("SPECJAX_MEMORY", "1.2e6")
    found = sj.generate(narrow, prompts, **options)
    ((rows, _),) = loops(calls)
    assert 1 < rows < 8 and found == expected
    assert [r.manifest for r in found] == [r.manifest for r in expected]
    assert found[0].manifest.rows == 8  # the default `k` is priced by the rows asked for


@pytest.mark.thorough
def test_texts_that_outgrow_the_memory_start_again_in_fewer_rows(narrow, calls, monkeypatch):
    prompts, options = prompts_of(9, 9, 9), {"n": 2, "batch_size": 4, "logprobs": True, **HOT}
    options["max_new_tokens"] = [300, 300, 5]
    expected = sj.generate(narrow, prompts, **options)
    calls.clear()
    monkeypatch.setenv("SPECJAX_MEMORY", str(planned_peak(narrow, prompts * 2, 4, 1)))
    found = sj.generate(narrow, prompts, **options)
    assert loops(calls) in ({(4, 256), (1, 512)}, {(4, 256), (2, 512)})
    assert [r.tokens for r in found] == [r.tokens for r in expected]
    assert [len(r.trace) for r in found] == [300] * 4 + [5] * 2

    with pytest.raises(sj.errors.OutOfMemory, match="the text to grow from") as caught:
        sj.generate(narrow, prompts[:2], max_new_tokens=[5, 8000], batch_size=1)
    assert [result and len(result.tokens) for result in caught.value.results] == [5, None]


@pytest.mark.thorough
def test_a_rollout_of_unlike_prompts_holds_one_cache_and_keeps_its_order(narrow, calls):
    prompts = prompts_of(*[9] * 3, 1100, *[12] * 7)
    options = {"n": 4, "batch_size": 32, "max_new_tokens": [*range(1, 12)], "temperature": 1.0}
    gc.collect()
    before, found = live_bytes(), sj.rollout(narrow, prompts, **options)
    assert loops(calls) == {(32, 256), (4, 1120)}
    outputs, cache = sum(x.nbytes for x in jax.tree.leaves(found)), 32 * 256 * 288
    assert cache < max(size for *_, size in calls) - before - outputs < 1.2 * cache
    results = sj.generate(narrow, prompts, logprobs=True, **options)
    assert found.output() == [result.tokens for result in results]
    logprobs = np.asarray(found.logprobs)[np.asarray(found.mask)]
    assert logprobs == pytest.approx([x for r in results for x in r.logprobs], abs=1e-4)


@pytest.mark.thorough
def test_an_accelerator_compiles_one_loop_for_4000_tokens(as_on_a_gpu, calls, compilations):
    run = Run(sj.Decoder(as_on_a_gpu), [Request([1], max_new_tokens=4000)], batch_size=1)
    run.advance(1)
    with compilations() as events:
        (result,) = (update.result for update in run if update.result)
    assert (len(result.tokens), events, loops(calls)) == (4000, [], {(1, 4096)})


@pytest.mark.thorough
def test_an_accelerator_compiles_every_batch_before_its_first_round(
    narrow, as_on_a_gpu, calls, compilations, monkeypatch
):
    """The prompts also need both widths of its prefill: a wide chunk, a narrow one, and both."""
    prompts = prompts_of(9, 400, 2100, 9, 9, 9)
    requests = [Request(p, max_new_tokens=2 + i) for i, p in enumerate(prompts)]
    requests[0] = Request(prompts[0], max_new_tokens=2, n=5)
    one_long_row = planned_peak(as_on_a_gpu, prompts[2:3], 1, 4, width=2304)
    monkeypatch.setenv("SPECJAX_MEMORY", str(one_long_row))
    run = Run(sj.Decoder(as_on_a_gpu), requests, batch_size=4, logprobs=True)
    updates = run.advance(1)
    with compilations() as events:
        found = {u.index: u.result for u in (*updates, *run) if u.result}
    assert events == [] and loops(calls) == {(4, 512), (1, 2304)}

    monkeypatch.delenv("SPECJAX_MEMORY")
    for update in Run(sj.Decoder(narrow), requests, batch_size=1, logprobs=True):
        assert found[update.index].tokens == update.result.tokens
        assert found[update.index].logprobs == pytest.approx(update.result.logprobs, abs=1e-4)
