"""The accelerator benchmark's deadlines, crashes, resuming and conclusions, on mock jobs."""

import importlib
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from specjax_kernels import blocks

HERE = Path(__file__).parent
LOOP = {"status": "timed", "role": "target", "batch": 1, "top_p": None, "quantize": None}
LOOP |= {"capture": False, "backend": "slow"}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the command on jobs that are given as keywords by name, and returns what it left.

    Its clock jumps forward by `skip` seconds when a job says that it hangs.
    """
    monkeypatch.syspath_prepend(HERE.parents[1] / "experiments")
    monkeypatch.setenv("PYTHONPATH", str(HERE))
    script = importlib.import_module("accelerator_benchmark")
    job, output = script.plan.Job, tmp_path / "results.json"

    def run(jobs, *arguments, skip=0, **machine):
        def now():
            return time.monotonic() + skip * (output.exists() and "hanging" in output.read_text())

        planned = [job(n, "mock_jobs:job", {"name": n, **own}, 1000) for n, own in jobs.items()]
        monkeypatch.setattr("accelerator.runner.time", SimpleNamespace(monotonic=now))
        monkeypatch.setattr(script.plan, "MACHINE", job("machine", "mock_jobs:machine", machine))
        monkeypatch.setattr(script.plan, "jobs", lambda setup: planned)
        (diary := tmp_path / "results-files" / "diary").unlink(missing_ok=True)
        status = script.main(["--output", str(output), *arguments])
        report = json.loads(output.read_text())
        return SimpleNamespace(
            **report,
            status=status,
            statuses=[entry["status"] for entry in report["jobs"].values()],
            diary=diary.read_text().splitlines() if diary.exists() else [],
            files=diary.parent,
        )

    return run


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_a_wave_prepares_together_and_then_takes_turns(run):
    found = run({"correctness/a": {}, "correctness/b": {}, "models/c": {}})
    assert sorted(found.diary[:2]) == ["correctness/a prepared", "correctness/b prepared"]
    steps = [line.partition("/")[2] for line in found.diary[2:]]
    assert steps == ["a began", "a ended", "b began", "b ended", "c prepared", "c began", "c ended"]
    assert (found.status, found.format, found.correctness) == (0, 2, "passed")
    assert not found.rehearsal and "chatter" in (found.files / "log.txt").read_text()


def test_a_crash_keeps_what_was_found_and_costs_no_other_job(run):
    found = run({"models/a": {"fault": "raise"}, "models/b": {"fault": "abort"}, "models/c": {}})
    assert found.status == 1 and found.statuses == ["crashed", "crashed", "done"]
    assert all(len(entry["records"]) == 1 for entry in found.jobs.values())
    assert found.jobs["models/a"]["reason"] == "exit status 1: ValueError: no such thing"
    assert found.jobs["models/b"]["reason"].startswith("exit status -9")


def test_a_late_job_is_ended_with_its_children(run):
    found = run({"models/a": {"fault": "hang"}, "models/b": {}}, skip=2000)
    assert found.status == 1 and found.statuses == ["late", "done"]
    worker, child = found.jobs["models/a"]["records"][0]["pids"]
    assert not is_alive(worker) and not is_alive(child) and is_alive(os.getpid())
    assert "mock_jobs.py" in (found.files / "log.txt").read_text()  # where it hung


def test_a_command_that_runs_out_of_time_is_resumed(run):
    jobs = {"models/a": {"fault": "raise"}, "models/b": {}, "models/c": {"fault": "hang"}}
    jobs |= {"models/d": {}, "pair/e": {}}
    found = run(jobs, "--minutes", "10", skip=700)
    assert found.statuses == ["crashed", "done", "cut", "cut", "pending"]

    found = run(jobs | {"models/c": {}}, "--resume")
    assert found.statuses == ["crashed", "done", "done", "done", "done"]
    assert [entry["command"] for entry in found.jobs.values()] == [0, 0, 1, 1, 1]
    assert [record["name"] for record in found.jobs["models/c"]["records"]] == ["first"]

    found = run(jobs | {"models/a": {}}, "--resume", "--again", "--only", "*/a")
    assert found.status == 0 and {line.split()[0] for line in found.diary} == {"models/a"}


def test_a_slow_compilation_gives_way_to_the_jobs_that_are_ready(run, monkeypatch):
    monkeypatch.setattr("accelerator.runner.TURN_SECONDS", 600)
    found = run({"models/a": {"fault": "hang early"}, "models/b": {}}, "--minutes", "10")
    assert found.status == 0 and found.statuses == ["cut", "done"]


def test_a_job_without_room_runs_again_alone(run):
    found = run({"models/a": {"fault": "no room"}, "models/b": {}})
    assert found.statuses == ["done", "done"] and found.diary[-3] == "models/a prepared"


def test_a_failed_check_marks_every_timing(run, capsys):
    plain = LOOP | {"k": 0, "seconds": 1, "share_of_roofline": 0.9}
    jobs = {"correctness/a": {"record": {"status": "wrong"}}, "models/plain": {"record": plain}}
    assert run(jobs, "--only", "models").targets[0]["verdict"] == "met, unchecked"
    found = run(jobs, "--resume")
    assert (found.status, found.correctness, found.targets[0]["verdict"]) == (1, "failed", "void")
    assert found.jobs["models/plain"]["records"][0]["correctness"] == "failed"
    assert "FAULT in correctness/a: wrong" in capsys.readouterr().out


def test_the_targets_and_the_tuned_sizes_follow_from_the_records(run):
    def timed(**fields):
        return {"record": {"status": "timed", **fields}}

    def sizes(kernel, seconds, is_present):
        own = {"kernel": kernel, "backend": "pallas-triton", "sizes": {"tile": seconds}}
        return timed(**own, seconds=seconds, is_present=is_present)

    jobs = {
        "correctness/a": {},
        "models/plain": timed(**LOOP, k=0, seconds=6, share_of_roofline=0.85),
        "models/drafted": timed(**LOOP, k=4, seconds=12, share_of_roofline=0.65),
        "kernels/attention-0": timed(name="slow", baseline=False, speedup=0.5),
        "kernels/attention-1": timed(name="slow", baseline=False, speedup=4.5),
        "kernels/attention-2": timed(name="unused", baseline=False, speedup=9),
        "peers/torch-compiled": timed(seconds=9),
        "peers/torch-eager": timed(seconds=3),
        "peers/transformers": {"fault": "raise"},
        "tuning/a": sizes("attention", 100, True),
        "tuning/b": sizes("attention", 99, False),
        "tuning/c": sizes("residual", 100, True),
        "tuning/d": sizes("residual", 90, False),
    }
    found = run(jobs)
    assert found.status == 0
    assert [row["found"] for row in found.targets] == pytest.approx([0.85, 0.5, 0.65, 1.5, None])
    verdicts = ["met", "missed", "missed", "met", "not measured"]
    assert [row["verdict"] for row in found.targets] == verdicts
    assert found.composed_speedups == {"models/drafted": pytest.approx(3.3616 / 2)}
    table = blocks.read(found.files / "blocks.json")
    tiles = [table[k, "pallas-triton", "a card"].sizes["tile"] for k in ("attention", "residual")]
    assert tiles == [100, 90]

    found = run(jobs, "--resume", "--again", "--only", "models/plain", kind="another card")
    assert found.targets[1]["found"] is None and not found.composed_speedups


@pytest.mark.parametrize(
    ("before", "arguments", "platform", "message"),
    [
        ("{}", [], "cpu", "JAX finds no TPU or GPU"),
        ("{}", ["--only", "model"], "gpu", "--only model fits no stage or job"),
        ("{}", ["--backend", "palas"], "gpu", "invalid choice"),
        ("{}", ["--minutes", "0"], "gpu", "must be positive"),
        ("{}", ["--again"], "gpu", "--again needs --resume and --only"),
        ("{", ["--resume"], "gpu", "cannot resume from"),
        ('{"format": 1}', ["--resume"], "gpu", "its format is 1, and not 2"),
        ('{"format": 2, "options": {"tiny": true}}', ["--resume"], "gpu", "--tiny was True"),
    ],
)
def test_a_refusal_leaves_the_file_alone(
    run, tmp_path, capsys, before, arguments, platform, message
):
    (path := tmp_path / "results.json").write_text(before)
    with pytest.raises(SystemExit):
        run({}, *arguments, platform=platform)
    assert message in capsys.readouterr().err and path.read_text() == before
