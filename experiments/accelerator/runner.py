"""This module runs each job in a process of its own, so that a hang or a crash costs that job only.

The jobs of a wave start together and compile. When all are ready or have ended, each in turn has
the device to itself.
"""

import contextlib
import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from accelerator.jobs import Job, Setup

#: A job's "status", "reason", "records", and the seconds before its turn and in all.
Entry = dict[str, Any]
Listener = Callable[[str, Entry], None]

TURN_SECONDS = 12  # about what a turn takes; so much of the command's time is kept for each
LEAST_SHARE = 0.5  # a job does not start with less than this share of its deadline left


class Runner:
    """A `Runner` runs jobs until `end`, by `time.monotonic`, and adds their output to `log`."""

    def __init__(self, log: Path, end: float) -> None:
        self._log, self._end = log, end

    def result_of(self, job: Job, setup: Setup) -> Entry:
        """Runs one job by itself, and returns its entry."""
        return self._run_together([job], setup, lambda *_: None)[0]

    def run(self, wave: Sequence[Job], setup: Setup, listen: Listener) -> None:
        """Runs the jobs that there is time for, and tells `listen` of each change to an entry.

        A job that ran out of memory beside the others runs again by itself.
        """
        left = self._end - time.monotonic()
        wave = [job for job in wave if left >= LEAST_SHARE * job.seconds]
        for job, entry in zip(wave, self._run_together(wave, setup, listen), strict=True):
            if len(wave) > 1 and "out of memory" in json.dumps(entry).lower():
                listen(
                    job.name,
                    {"status": "cut", "reason": "it needs the device alone", "records": []},
                )
                self.run([job], setup, listen)

    def _run_together(self, wave: Sequence[Job], setup: Setup, listen: Listener) -> list[Entry]:
        events: queue.Queue[tuple[_Process, Any]] = queue.Queue()
        processes: list[_Process] = []

        def end(process: _Process, status: str, reason: str | None = None) -> None:
            process.stop(status, reason, self._log)
            listen(process.job.name, process.entry)

        try:
            processes.extend(_Process(job, setup, events) for job in wave)
            while live := [each for each in processes if each.entry["status"] == "running"]:
                if not (busy := [each for each in live if not each.is_waiting]):
                    live[0].begin_turn()
                    continue
                # A slow compilation must not use up the turns of those that are ready.
                waiting = 0 if busy[0].has_turn else len(live) - len(busy)
                cut = self._end - TURN_SECONDS * waiting
                first = min(busy, key=lambda each: each.deadline)
                try:
                    wait = max(0, min(cut, first.deadline) - time.monotonic())
                    process, message = events.get(timeout=wait)
                except queue.Empty:
                    if first.deadline <= cut:
                        end(first, "late", f"it took more than {first.job.seconds:g} s")
                    elif time.monotonic() < self._end:
                        end(first, "cut", "the command's time ran out")
                    else:
                        break
                    continue
                if process not in live:
                    continue
                if message == "ready":
                    process.is_waiting = True
                elif message in ("done", "crashed"):
                    end(process, message)
                else:
                    process.entry["records"].append(message)
                    listen(process.job.name, process.entry)
        finally:
            for process in processes:
                if process.entry["status"] == "running":
                    end(process, "cut", "the command ended first")
        return [process.entry for process in processes]


class _Process:
    """A `_Process` is one job's worker. It puts each message, with itself, on a queue."""

    def __init__(self, job: Job, setup: Setup, events: queue.Queue[Any]) -> None:
        self.job, self.is_waiting, self.has_turn = job, False, False
        self.entry: Entry = {"status": "running", "reason": None, "records": []}
        self._began = time.monotonic()
        self.deadline = self._began + job.seconds
        self._output = tempfile.TemporaryFile()  # noqa: SIM115, since `stop` closes it
        self._worker: Any = subprocess.Popen(
            [sys.executable, "-u", "-m", "accelerator.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=_environment(setup),
            encoding="utf-8",
            process_group=0,  # so that the compilers that it starts can be stopped with it
        )
        self._send(json.dumps([job.function, job.keywords, dataclasses.asdict(setup)]))
        threading.Thread(target=self._read, args=[events], daemon=True).start()

    def begin_turn(self) -> None:
        """Lets the job go on, with a new deadline."""
        self.is_waiting, self.has_turn, now = False, True, time.monotonic()
        self.entry["seconds_before_turn"] = round(now - self._began, 1)
        self.deadline = now + self.job.seconds
        self._send("go")

    def stop(self, status: str, reason: str | None, log: Path) -> None:
        """Ends the job's processes, which frees the device, and completes its entry and the log."""
        if status == "crashed":  # it is on its way out, and may still be saying why
            self._wait(5)
        if status == "late":
            self._signal(signal.SIGTERM)
            self._wait(2)
        self._signal(signal.SIGKILL)
        self._wait(10)
        with contextlib.suppress(BrokenPipeError):
            self._worker.stdin.close()
        with self._output:
            self._output.seek(0)
            output = self._output.read().decode(errors="replace")
        if status == "crashed":
            reason = f"exit status {self._worker.returncode}: {_cause(output)}"
        seconds = round(time.monotonic() - self._began, 1)
        self.entry |= {"status": status, "reason": reason, "seconds": seconds}
        with log.open("a", encoding="utf-8") as file:
            file.write(f"==== {self.job.name}: {status} after {seconds} s\n{output[-100_000:]}\n")

    def _read(self, events: queue.Queue[Any]) -> None:
        with self._worker.stdout as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # a crash may cut the last line short
                    events.put((self, json.loads(line)))
        events.put((self, "crashed"))  # which is ignored after "done"

    def _send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # `_read` reports the crash
            print(line, file=self._worker.stdin, flush=True)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._worker.pid, number)

    def _wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver may hold it for ever
            self._worker.wait(seconds)


def _cause(output: str) -> str:
    """Returns the last line of a job's output that names an error, or else its last line."""
    lines = ["it printed nothing", *filter(str.strip, output.splitlines())]
    named = [line for line in lines if "error" in line.lower() and not line[0].isspace()]
    return (named or lines)[-1][:400]


def _environment(setup: Setup) -> dict[str, str]:
    """Returns a worker's variables. Any that the user has set is kept."""
    defaults = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # a wave shares the device
        "JAX_COMPILATION_CACHE_DIR": f"{setup.work}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TORCHINDUCTOR_CACHE_DIR": f"{setup.work}/torch",
        "HF_HUB_OFFLINE": "1",
    }
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names together
        defaults["XLA_CLIENT_MEM_FRACTION"] = "0.95"
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    return defaults | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(paths)}
