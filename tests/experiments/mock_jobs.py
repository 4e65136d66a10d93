"""Jobs for the accelerator benchmark's runner, which need no JAX and misbehave on request."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path


def machine(setup, turn, platform="gpu", kind="a card"):
    yield {"platform": platform, "kind": kind, "cores": 16, "memory_bytes": 80e9, "kernels": []}
    yield {"versions": {"jax": "1"}, "bytes_per_second": 1e12, "flops_per_second": 1e14}


def job(setup, turn, name, fault=None, record=None):
    """Notes each of its steps in a file that all jobs share."""
    diary = Path(setup.files, "diary")

    def note(step):
        with diary.open("a") as file:
            print(name, step, file=file)

    print("a library's chatter")
    note("prepared")
    if fault == "hang early":
        yield {"name": "hanging", "status": "passed"}
        threading.Event().wait()
    turn()
    note("began")
    if fault == "no room" and diary.read_text().count(f"{name} began") == 1:
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    if fault == "hang":
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        yield {"name": "hanging", "status": "passed", "pids": [os.getpid(), child.pid]}
        threading.Event().wait()
    yield {"name": "first", "status": "passed"} | (record or {})
    if fault == "raise":
        raise ValueError("no such thing")
    if fault == "abort":
        os.kill(os.getpid(), signal.SIGKILL)
    note("ended")
