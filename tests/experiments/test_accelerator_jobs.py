"""The accelerator benchmark's jobs on models, and a rehearsal from a plain checkout."""

import gzip
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import specjax as sj
from specjax.benchmark.model_shapes import model_shapes
from tests.support.checkpoints import CONFIGS

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
ABSENT = ("bs4", "platformdirs", "llguidance", "jsonschema", "nbformat", "hatchling")


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    names = ("jobs", "plan", "loops", "weights", "correctness")
    return SimpleNamespace(**{n: importlib.import_module(f"accelerator.{n}") for n in names})


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_shapes_are_those_of_a_random_model(name, quantize):
    def shapes(make):
        model = make(CONFIGS[name], quantize=quantize, backend="xla")
        return {key: (leaf.shape, leaf.dtype) for key, leaf in model.params.items()}

    assert shapes(model_shapes) == shapes(sj.random_model)


def test_the_roofline_is_that_of_llama_3_8b(parts):
    """Meta gives 8,030,261,248 weights, of which the embedding table is not read."""
    config, weights = parts.jobs.LLAMA_8B, 8_030_261_248 - 128_256 * 4096
    machine = {"bytes_per_second": 3e12, "flops_per_second": 8e14}
    for quantize, size in (None, 2), ("int8", 1):
        model = model_shapes(config, quantize=quantize, backend="pallas-triton-interpret")
        narrow, wide = (parts.loops.pass_floor(model, machine, 64, w, 1000) for w in (1, 9))
        assert narrow == pytest.approx((size * weights + 64 * 1000 * 131_072) / 3e12, rel=1e-3)
        assert wide == pytest.approx(2 * 64 * 9 * weights / 8e14, rel=1e-3)


@pytest.mark.parametrize(("platform", "most"), [("gpu", 14), ("tpu", 1)])
def test_the_plan_names_real_jobs(parts, platform, most):
    machine = {"platform": platform, "memory_bytes": 80e9, "cores": 16, "versions": {"torch": None}}
    jobs = parts.plan.jobs(parts.jobs.Setup("", "", kernels=["a", "b"], machine=machine))
    assert (
        len({job.name for job in jobs}) == len(jobs) and parts.plan.parallel_jobs(machine) == most
    )
    for job in jobs:  # calling a generator checks its arguments, and runs nothing
        pkgutil.resolve_name(job.function)(None, None, **job.keywords)
    waves = list(parts.plan.waves(jobs, most))
    assert [job for wave in waves for job in wave] == jobs and max(map(len, waves)) <= most


@pytest.mark.thorough
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_judge_sees_a_token_that_is_not_the_likeliest(parts, quantize):
    config = parts.jobs.Setup("", "", tiny=True).config("target")
    model = parts.weights.drawn(model_shapes(config, quantize=quantize, backend="xla"), seed=0)
    logits = jax.jit(type(model).forward)(model, np.array([[1, 2, 3]]))[0, -1]
    assert 0.7 < logits.std() < 1.3
    for token, status in (logits.argmax(), "passed"), (logits.argsort()[-9], "wrong"):
        results = [SimpleNamespace(tokens=[int(token)])]
        assert parts.correctness.judge(model, [[1, 2, 3]], results)["status"] == status


@pytest.mark.thorough
def test_a_rehearsal_runs_from_a_checkout_without_the_rarer_packages(tmp_path):
    """This Python sees the installed libraries, but no editable install and nothing `ABSENT`."""
    (libraries := tmp_path / "libraries").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith((*ABSENT, "specjax")):
            (libraries / path.name).symlink_to(path)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    command = [tmp_path / "venv/bin/python", EXPERIMENTS / "accelerator_benchmark.py", "--tiny"]
    command += ["--work", "work", "--only", "correctness/greedy-window", "models/drafted-top-p"]
    variables = os.environ | {"PYTHONPATH": str(libraries), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    report = json.loads((tmp_path / "accelerator-benchmark.json").read_text())
    versions = report["commands"][0]["machine"]["versions"]
    assert report["rehearsal"] and (versions["specjax"], versions["jax"]) == (None, jax.__version__)
    plain, drafted = report["jobs"]["correctness/greedy-window"]["records"]
    assert plain["status"] == drafted["status"] == "passed"
    assert 0 < drafted["accepted"] < drafted["proposed"]
    (loop,) = report["jobs"]["models/drafted-top-p"]["records"]
    assert loop["drafts_per_round"] == 4 and loop["correctness"] == "incomplete"
    files = tmp_path / "accelerator-benchmark-files"
    assert b"HloModule jit_loop" in gzip.decompress((files / "drafted.hlo.txt.gz").read_bytes())
    assert json.loads(gzip.decompress((files / "drafted.trace.json.gz").read_bytes()))[
        "traceEvents"
    ]
