"""What this CPU can run, on how many threads, and where what is compiled for it is kept."""

import os
from pathlib import Path

THREADS_VARIABLE = "SPECJAX_NUM_THREADS"


def cpu_features() -> frozenset[str]:
    """The CPU's instruction sets as Linux names them. Elsewhere none are assumed."""
    for line in _read("/proc/cpuinfo").splitlines():
        if line.startswith(("flags", "Features")):  # on x86, and on Arm
            return frozenset(line.split())
    return frozenset()


def thread_count() -> int:
    """One thread for each physical core that this process may use, unless the user says."""
    if setting := os.environ.get(THREADS_VARIABLE):
        if not (setting.isdecimal() and 1 <= int(setting) <= 1024):
            raise ValueError(f"{THREADS_VARIABLE} must be from 1 to 1024, not {setting!r}")
        return int(setting)
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    match _read("/sys/fs/cgroup/cpu.max").split():  # a container's share
        case [quota, period] if quota.isdecimal():
            return max(1, min(cores, int(quota) // int(period)))
    return cores


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "specjax"


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
