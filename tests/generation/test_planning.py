"""The plan of a run, as a function of shapes, the platform and the bytes that are available."""

import dataclasses
import types

import numpy as np
import pytest

import specjax as sj
from specjax.batch import device_memory, loop
from specjax.batch.planning import Planner
from specjax.sampling.settings import Request
from specjax_models.contract.model import chunk_widths
from specjax_models.devices.backends import Backend
from tests.scale.count import Case
from tests.support.checkpoints import counting

GB = 10**9


@pytest.fixture(scope="module")
def counter(table):
    return sj.Decoder(table(counting(), max_position_embeddings=10**6))


def requests_of(lengths, budget=16, **fields):
    return [Request([0] * length, max_new_tokens=budget, **fields) for length in lengths]


def sizes(batches):
    return [(batch.shape.rows, batch.shape.capacity) for batch in batches]


def test_a_long_prompt_gets_rows_of_its_own_and_like_ones_share(counter):
    def plan(lengths, **options):
        return Planner(counter, requests_of(lengths), 8, None, **options).plan()

    batches = plan([9, 9, 4000, *[9] * 20])
    assert sizes(batches) == [(8, 256), (1, 8192)] and batches[1].samples.tolist() == [2]
    assert sizes(plan([9, 200, 800])) == [(3, 1024)]
    assert sizes(plan([3000, 5000, 9])) == [(2, 8192), (1, 256)]
    assert sizes(plan([9, 4000], width=4032)) == [(1, 256), (1, 4032)]
    assert sizes(plan([9, 4000], together=True)) == [(2, 8192)]


def test_ten_thousand_prompts_stay_nearly_in_order_and_share_two_shapes(counter):
    lengths = np.where(np.random.default_rng(0).random(10_000) < 0.02, 2000, 9)
    batches = Planner(counter, requests_of(lengths), 8, None).plan()
    order = np.concatenate([batch.samples for batch in batches])
    assert sorted(order) == list(range(10_000))
    assert np.abs(order - np.arange(10_000)).max() < 256
    assert len({batch.shape for batch in batches}) == 2 and len(batches) < 50
    assert all(len({*lengths[batch.samples]}) == 1 for batch in batches)


def test_prompts_that_are_read_together_are_of_like_length(counter):
    requests = requests_of([5, 100] * 4, n=3)
    (batch,) = Planner(counter, requests, 24, None).plan()
    assert batch.shape.prefill_rows == 3
    assert (batch.samples // 3).tolist() == np.repeat([0, 2, 4, 6, 1, 3, 5, 7], 3).tolist()


def test_a_budget_costs_a_cpu_nothing_until_it_is_used(counter):
    small, large = (Planner(counter, requests_of([9] * 8, n), 8, 10**7) for n in (1, 900_000))
    assert sizes(large.plan()) == sizes(small.plan()) == [(8, 256)]


def test_an_accelerator_reserves_the_budget_in_one_batch():
    requests = requests_of([9, 3000, *[9] * 20], 4000)
    (batch,) = Planner(Case(layers=1).decoder, requests, 8, None).plan()
    assert sizes([batch]) == [(8, 8192)] and batch.is_reserved


@pytest.mark.thorough
def test_an_accelerator_gives_up_rounding_and_then_rows_and_then_refuses():
    decoder, slot = Case(layers=2).decoder, 2 * 2 * 8 * 128 * 2  # layers, K and V, heads, bfloat16

    def plan(memory, lengths=(100,) * 256, budget=4000, **options):
        return Planner(decoder, requests_of(lengths, budget), 256, memory, **options).plan()

    assert sizes(plan(80 * GB)) == [(256, 8192)]
    assert sizes(plan(18 * GB)) == [(256, 4352)]
    ((rows, capacity),) = sizes(plan(10 * GB))
    weights = 2 * (2 * 128_256 * 4096 + 2 * 218_103_808)
    assert 0.6 < rows * capacity * slot / (10 * GB - weights) < 0.9
    assert sizes(plan(10 * GB, [100] * 256 + [7000], 400)) == [(256, 512), (1, 7424)]
    with pytest.raises(sj.errors.OutOfMemory, match="prompt 1 in a batch of 256"):
        plan(10 * GB, together=True)
    with pytest.raises(
        sj.errors.OutOfMemory, match=r"prompt 1 alone.*weights 2\.97 GB.*has 3\.00 GB"
    ):
        plan(3 * GB)


@pytest.mark.parametrize(
    ("rows", "widths"), [(1, [512, 128]), (4, [512, 32]), (7, [256, 16]), (64, [32]), (256, [16])]
)
def test_a_prefill_is_wide_for_few_rows_and_narrow_for_many(rows, widths):
    assert chunk_widths(Backend("cuda", "xla"), rows, 4096) == widths
    assert chunk_widths(Backend("tpu", "xla"), rows, 24) == [min(widths[0], 24)]
    assert chunk_widths(Backend("cpu", "xla"), rows, 4096) == [64]


def test_loops_are_captured_only_on_request_and_on_cuda(monkeypatch):
    cuda = Backend("cuda", "xla")
    assert loop.compiler_options(cuda) == {}
    monkeypatch.setenv("SPECJAX_CAPTURE_LOOPS", "1")
    assert loop.compiler_options(cuda)
    assert loop.compiler_options(dataclasses.replace(cuda, platform="tpu")) == {}
    monkeypatch.setenv("SPECJAX_CAPTURE_LOOPS", "yes")
    with pytest.raises(ValueError, match="SPECJAX_CAPTURE_LOOPS must be 0 or 1"):
        loop.compiler_options(cuda)


def free_bytes(decoder):
    found = device_memory.available_bytes(decoder)
    return found and (found - device_memory.weight_bytes_a_device(decoder)) / 0.95


@pytest.mark.parametrize(
    ("line", "folder", "names", "prefix"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current"), ""),
        ("4:memory:/gone", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_a_cgroups_limit_counts_on_a_cpu(
    counter, tmp_path, monkeypatch, line, folder, names, prefix
):
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / names[0]).write_text("max\n")
    stat = f"anon 5\n{prefix}active_file 100000\n{prefix}inactive_file 200000\n"
    for name, text in zip((*names, "memory.stat"), ("9000000\n", "2000000\n", stat), strict=True):
        (tmp_path / folder / name).write_text(text)
    monkeypatch.setattr(device_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(device_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(device_memory, "_devices_of", lambda _: [device("cpu")])
    assert free_bytes(counter) == pytest.approx(7_300_000, abs=2)


def device(platform, stats=None):
    return types.SimpleNamespace(platform=platform, memory_stats=lambda: stats)


def test_the_fullest_accelerator_decides_and_the_variable_overrides_it(counter, monkeypatch):
    devices = [device("gpu", {"bytes_limit": 80 * GB, "bytes_in_use": n * GB}) for n in (16, 30)]
    monkeypatch.setattr(device_memory, "_devices_of", lambda _: devices)
    assert free_bytes(counter) == pytest.approx(50 * GB)
    devices = [device("gpu")]
    assert free_bytes(counter) is None
    monkeypatch.setenv("SPECJAX_MEMORY", "40e9")
    assert device_memory.available_bytes(counter) == 40 * GB
    monkeypatch.setenv("SPECJAX_MEMORY", "40 GB")
    with pytest.raises(ValueError, match="SPECJAX_MEMORY must be bytes"):
        device_memory.available_bytes(counter)
