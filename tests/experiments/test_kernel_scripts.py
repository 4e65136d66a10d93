"""The accelerator benchmark's jobs on kernels, and the tuning script, at toy sizes."""

import dataclasses
import importlib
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
        "jobs": "accelerator.jobs",
        "kernels": "accelerator.kernels",
        "checks": "accelerator.kernel_checks",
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


def records_of(scripts, job, **keywords):
    setup = scripts.jobs.Setup("", "", tiny=True, kernels=[TRITON], machine={"platform": "cpu"})
    return {record["name"]: record for record in job(setup, lambda: None, **keywords)}


@pytest.mark.thorough
def test_the_benchmark_compares_kernels_with_baselines(scripts, monkeypatch):
    def refuse():
        raise NotImplementedError("not here")

    real = scripts.baselines.baselines
    monkeypatch.setattr(scripts.kernels, "baselines", lambda case: {"absent": refuse} | real(case))
    found = records_of(scripts, scripts.kernels.compare, index=0)
    ours, others = found.pop(TRITON), found.values()
    assert found["absent"]["reason"] == "NotImplementedError: not here"
    assert found["dot_product_attention, xla"]["status"] == "timed"
    assert all(r["baseline"] and bool(r["seconds"]) != bool(r["reason"]) for r in others)
    assert ours["speedup"] == min(r["seconds"] for r in others if r["seconds"]) / ours["seconds"]


def test_the_benchmark_does_not_time_a_wrong_kernel(scripts, spoil):
    spoil(lambda sizes: True)
    ours = records_of(scripts, scripts.kernels.compare, index=1)[TRITON]
    assert (ours["status"], ours["seconds"], ours["speedup"]) == ("wrong", None, None)


@pytest.mark.thorough
def test_the_checks_of_a_kernel_see_each_fault(scripts, spoil, monkeypatch):
    attend, store = specjax_kernels.verification_attention, specjax_kernels.store

    def faulty(queries, keys, values, *rest, backend, ring=False, **options):
        """Takes a ring for a plain cache, and lets the slots after the text reach the result."""
        found = attend(queries, keys, values, *rest, **options)
        return found if backend == "xla" or ring else found + 0 * values.sum()

    def stores_padding(*arrays, backend, ring):
        return store(*arrays[:-1], arrays[-1] | (backend != "xla"), ring=ring)

    spoil(lambda sizes: True)
    monkeypatch.setattr(specjax_kernels, "store", stores_padding)
    monkeypatch.setattr(specjax_kernels, "verification_attention", faulty)
    found = records_of(scripts, scripts.checks.compare, backend=TRITON)
    assert [record["status"] for record in found.values()] == ["wrong"] * 7


def test_the_check_of_attention_sees_a_missing_slot_and_a_nan(scripts):
    case = scripts.cases.Attention(heads=8, kv_heads=1, dim=64)
    attend, (*arrays, lengths, visible) = case.call("xla")
    attend = jax.jit(attend)
    expected = attend(*arrays, lengths, visible)
    assert case.error(attend(*arrays, lengths - 1, visible), expected) > case.tolerance
    assert case.error(expected.at[0, 0, 0, 0].set(float("nan")), expected) > case.tolerance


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
