"""The accelerator benchmark and the tuning script, at toy sizes."""

import dataclasses
import importlib
import json
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import specjax_kernels
from specjax_kernels import blocks

TRITON = "pallas-triton-interpret"


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    names = {
        "benchmark": "accelerator_benchmark",
        "tuner": "tune_kernels",
        "cases": "support.kernel_cases",
        "baselines": "support.attention_baselines",
    }
    return SimpleNamespace(**{k: importlib.import_module(name) for k, name in names.items()})


@pytest.fixture
def spoil(monkeypatch):
    """Makes the sampling kernels give other tokens, under the sizes that `when` accepts."""
    sample = specjax_kernels.sample_residual

    def spoil(when):
        def wrong(*arguments, backend):
            is_wrong = backend != "xla" and when(blocks.lookup("residual", backend).sizes)
            return sample(*arguments) + is_wrong

        monkeypatch.setattr(specjax_kernels, "sample_residual", wrong)

    return spoil


def benchmark(scripts, tmp_path, *arguments):
    path = tmp_path / "results.json"
    status = scripts.benchmark.main(["--tiny", "--output", str(path), *arguments])
    return status, json.loads(path.read_text())


@pytest.mark.thorough
def test_the_benchmark_compares_kernels_with_baselines(scripts, tmp_path):
    status, report = benchmark(scripts, tmp_path, "--only", "kernels", "--kernels", TRITON)
    assert status == 0 and report["format"] == 1 and report["versions"]["jax"] == jax.__version__
    assert report["device"]["kind"] == jax.devices()[0].device_kind
    attention = {r["name"]: r for r in report["kernels"] if r["kernel"] == "attention"}
    ours, others = attention.pop(TRITON), attention.values()
    assert attention["dot_product_attention, xla"]["status"] == "timed"
    assert all(bool(r["seconds"]) != bool(r["reason"]) for r in others)
    assert ours["speedup"] == min(r["seconds"] for r in others if r["seconds"]) / ours["seconds"]
    assert [r["status"] for r in report["kernels"] if r["kernel"] == "residual"] == ["timed"] * 2


def test_the_benchmark_does_not_time_a_wrong_kernel(scripts, tmp_path, spoil, monkeypatch):
    spoil(lambda sizes: True)
    monkeypatch.delitem(scripts.cases.TINY_CASES, "tiny attention")
    status, report = benchmark(scripts, tmp_path, "--only", "kernels", "--kernels", TRITON)
    ours, _ = report["kernels"]
    assert (status, ours["status"], ours["seconds"]) == (1, "wrong", None)


def test_what_cannot_be_set_up_is_listed_and_ends_nothing(scripts, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("not here")

    monkeypatch.setattr(scripts.benchmark, "baselines", lambda case: {"absent": refuse})
    monkeypatch.setattr(scripts.benchmark.sj, "random_model", refuse)
    monkeypatch.delitem(scripts.cases.TINY_CASES, "tiny vocabulary")
    status, report = benchmark(scripts, tmp_path, "--kernels", TRITON)
    failed = [report["kernels"][-1], *report["models"]]
    assert status == 1 and [r["reason"] for r in failed] == ["NotImplementedError: not here"] * 4
    with pytest.raises(SystemExit):
        benchmark(scripts, tmp_path, "--backend", "palas")


def test_the_check_of_attention_sees_a_missing_slot_and_a_nan(scripts):
    case = scripts.cases.Attention(heads=8, kv_heads=1, dim=64)
    attend, (*arrays, lengths, visible) = case.call("xla")
    attend = jax.jit(attend)
    expected = attend(*arrays, lengths, visible)
    assert case.error(attend(*arrays, lengths - 1, visible), expected) > case.tolerance
    assert case.error(expected.at[0, 0, 0, 0].set(float("nan")), expected) > case.tolerance


@pytest.mark.thorough
def test_the_benchmark_sets_models_against_the_roofline(scripts, tmp_path):
    status, report = benchmark(scripts, tmp_path, "--only", "models", "--backend", "xla")
    draft, target, round_ = report["models"]
    assert status == 0 and round_["bytes"] == target["bytes"] + 4 * draft["bytes"]
    layer, head, cache = 32 * (64 + 32 + 3 * 64), 300 * 32, 8 * 2 * 16
    assert target["bytes"] == pytest.approx(2 * (2 * (layer + cache) + head), rel=0.02)
    floor = round_["bytes"] / report["bytes_per_second"]
    assert round_["share_of_roofline"] == pytest.approx(floor / round_["seconds"])


@pytest.mark.thorough
def test_the_paged_baseline_gets_the_same_problem(scripts, monkeypatch):
    from jax.experimental.pallas.ops.tpu import ragged_paged_attention as library

    monkeypatch.setattr(library, "ragged_paged_attention", library.ref_ragged_paged_attention)
    case = scripts.cases.Attention(batch=2, context=100, heads=4, kv_heads=2, ragged=True)
    paged, reference = (
        f(*inputs) for f, inputs in (scripts.baselines.paged(case), case.call("xla"))
    )
    assert case.error(paged, reference) < case.tolerance


def tune(scripts, tmp_path, monkeypatch, seconds):
    """Tunes the residual's tile, under a clock that gives `seconds[tile]`."""

    def clock(*_):
        return lambda: seconds[blocks.lookup("residual", TRITON).sizes["tile"]]

    monkeypatch.setattr(scripts.cases.Timer, "compile", clock)
    monkeypatch.setitem(scripts.tuner.CHOICES, ("residual", "pallas-triton"), {"tile": (128,)})
    path = tmp_path / "blocks.json"
    arguments = ["--tiny", "--only", "residual", "--kernels", TRITON, "--table", str(path)]
    return scripts.tuner.main(arguments), path


@pytest.mark.parametrize(
    ("seconds", "wrong", "wins"), [(0.5, False, True), (0.5, True, False), (0.99, False, False)]
)
def test_tuning_keeps_the_fastest_right_sizes(
    scripts, tmp_path, monkeypatch, spoil, seconds, wrong, wins
):
    spoil(lambda sizes: wrong and sizes["tile"] == 128)
    present = blocks.lookup("residual", TRITON)
    status, path = tune(scripts, tmp_path, monkeypatch, {present.sizes["tile"]: 1, 128: seconds})
    expected = dataclasses.replace(
        present,
        device=jax.devices()[0].device_kind,
        sizes=present.sizes | ({"tile": 128} if wins else {}),
        tuned=f"jax {jax.__version__}",
    )
    assert status == 0 and blocks.read(path) == blocks.read() | {expected.key: expected}


def test_tuning_writes_nothing_if_all_sizes_are_wrong(scripts, tmp_path, monkeypatch, spoil):
    spoil(lambda sizes: True)
    status, path = tune(scripts, tmp_path, monkeypatch, {})
    assert status == 1 and not path.exists()


def test_a_trial_run_leaves_the_packaged_table_alone(scripts, capsys, monkeypatch):
    monkeypatch.setattr(blocks, "record", None)
    with pytest.raises(SystemExit):
        scripts.tuner.main(["--tiny"])
    assert "name another --table" in capsys.readouterr().err


def test_tuning_knows_every_kernel(scripts):
    for entry in blocks.read().values():
        assert scripts.tuner.CHOICES[entry.key[:2]].keys() <= entry.sizes.keys()
