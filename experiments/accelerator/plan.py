"""This module lists the benchmark's jobs, in the order in which they run."""

import fnmatch
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from support import kernel_cases as cases

from accelerator.jobs import Job, K, Record, Setup

STAGES = ("machine", "correctness", "models", "kernels", "peers", "pair", "tuning")
MACHINE = Job("machine", "accelerator.machine:measure")


def jobs(setup: Setup) -> list[Job]:
    """Returns all jobs after the first, which is `MACHINE`."""
    stages = (_correctness, _models, _kernels, _peers, _pair, _tuning)
    return [job for stage in stages for job in stage(setup)]


def select(jobs: list[Job], patterns: Sequence[str] | None) -> list[Job]:
    """Returns the jobs whose stage or name fits a pattern, or all of them if there is none."""

    def fits(job: Job, pattern: str) -> bool:
        return job.stage == pattern or fnmatch.fnmatchcase(job.name, pattern)

    for pattern in patterns or ():
        if pattern not in STAGES and not any(fits(job, pattern) for job in jobs):
            names = ", ".join([*STAGES, *(job.name for job in jobs)])
            raise ValueError(f"--only {pattern} fits no stage or job; there are {names}")
    return [job for job in jobs if any(fits(job, pattern) for pattern in patterns or ["*"])]


def parallel_jobs(machine: Record) -> int:
    """Returns how many jobs may compile at once. Only one process can open a TPU."""
    if machine["platform"] != "gpu":
        return 1
    return max(1, min(machine["cores"] - 2, int(machine["memory_bytes"] // 5e9)))


def waves(jobs: list[Job], most: int) -> Iterator[list[Job]]:
    """Yields the jobs of each stage in as few groups as possible, of about equal size."""
    for _, group in itertools.groupby(jobs, lambda job: job.stage):
        own = list(group)
        size = math.ceil(len(own) / math.ceil(len(own) / most))
        yield from (own[first : first + size] for first in range(0, len(own), size))


def _correctness(setup: Setup) -> Iterator[Job]:
    def job(name: str, function: str, **keywords: Any) -> Job:
        return Job(f"correctness/{name}", f"accelerator.{function}", keywords, 240)

    for backend in setup.kernels:
        yield job(f"kernels-{backend}", "kernel_checks:compare", backend=backend)
        yield job(f"greedy-{backend}", "correctness:greedy", backend=backend)
    yield job("greedy-window", "correctness:greedy", has_window=True)
    yield job("greedy-int8", "correctness:greedy", quantize="int8")
    for layout in "replay_frontier", "retained_frontier":
        yield job(f"checker-{layout}", "correctness:checker", layout=layout)


def _models(setup: Setup) -> Iterator[Job]:
    def job(name: str, **keywords: Any) -> Job:
        return Job(f"models/{name}", "accelerator.loops:time_loop", keywords, 360)

    yield job("plain", keep=True)
    yield job("drafted", k=K)
    yield job("plain-top-p", top_p=0.9)
    yield job("drafted-top-p", k=K, top_p=0.9, keep=True)
    yield job("draft-alone", role="draft")
    if setup.machine["platform"] == "gpu":
        yield job("plain-captured", capture=True)
        yield job("drafted-captured", k=K, capture=True)
        yield job("drafted-top-p-captured", k=K, top_p=0.9, capture=True)
        check = "accelerator.correctness:greedy"
        yield Job("models/greedy-captured", check, {"capture": True}, 240)
    if not setup.quantize:
        yield job("plain-int8", quantize="int8")
        yield job("drafted-int8", k=K, quantize="int8")
    for batch in batches(setup):
        for k in (0, K) if setup.tiny else (0, 2, K, 8):
            yield job(f"batch-{batch}-width-{k + 1}", batch=batch, k=k)
        yield job(f"batch-{batch}-default", batch=batch, k=None)


def batches(setup: Setup) -> list[int]:
    """Returns the large batches. Each takes about 45 GB, so a smaller device gets none."""
    if setup.tiny:
        return [4]
    return [64, 256] if setup.machine["memory_bytes"] > 60e9 else []


def _kernels(setup: Setup) -> Iterator[Job]:
    for index, case in enumerate((cases.TINY_CASES if setup.tiny else cases.CASES).values()):
        yield Job(f"kernels/{case.kernel}-{index}", "accelerator.kernels:compare", {"index": index})


def _peers(setup: Setup) -> Iterator[Job]:
    if setup.machine["platform"] == "tpu" or setup.machine["versions"]["torch"] is None:
        return
    for mode in ("compiled",) if setup.tiny else ("compiled", "tuned", "eager"):
        yield Job(f"peers/torch-{mode}", "accelerator.peers:own_model", {"mode": mode}, 180)
    yield Job("peers/transformers", "accelerator.peers:library", seconds=180)


def _pair(setup: Setup) -> Iterator[Job]:
    yield Job("pair/python-sources", "accelerator.pair:train_and_decode", seconds=420)


def _tuning(setup: Setup) -> Iterator[Job]:
    for kernel, backend in itertools.product(["attention", "residual"], setup.kernels):
        parts = 5 if kernel == "attention" and not setup.tiny else 1
        for part in range(parts):
            keywords = {"kernel": kernel, "backend": backend, "part": part, "parts": parts}
            yield Job(
                f"tuning/{kernel}-{backend}-{part}", "accelerator.tuning:try_sizes", keywords, 180
            )
