"""Two processes on loopback, with two devices each."""

import json
import socket
import subprocess
import sys

import pytest

from tests.mesh import host
from tests.support.pages import ROOT


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize(("shape", "job"), [("2x2", "decode"), ("2x2", "train"), ("1x4", "train")])
def test_two_processes_give_the_results_of_one(stored, tmp_path, shape, job):
    """On 2x2 the rows are split between the processes, and on 1x4 the weights are."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    folders, logs = (stored(), stored(noise=0.1)), [tmp_path / f"{i}.log" for i in "01"]

    def start(index):
        arguments = [port, str(index), shape, job, *folders, tmp_path]
        command = [sys.executable, "-m", host.__name__, *arguments]
        with logs[index].open("w") as log:
            return subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)

    processes = [start(0), start(1)]
    try:
        expected = host.work(*folders, tmp_path / "alone", None, job)
        for process, log in zip(processes, logs, strict=True):
            assert process.wait(timeout=900) == 0, log.read_text()
    finally:
        for process in processes:
            process.kill()
    if job == "train":
        expected["loss"] = pytest.approx(expected["loss"], rel=1e-4)
    assert [json.loads((tmp_path / f"{i}.json").read_text()) for i in "01"] == [expected] * 2
