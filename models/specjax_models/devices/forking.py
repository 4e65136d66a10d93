"""This module refuses work in a process that was forked from one in which JAX was running.

A fork keeps JAX's state but not its threads, so the child would wait for them for ever.
"""

import os
from pathlib import Path

from jax._src import xla_bridge  # JAX has no public way to ask without starting a back end

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in Linux's /proc/self/stat


def require_unforked() -> None:
    """Raises RuntimeError if this process was forked after JAX's back end had started."""
    if _lost_threads:
        raise RuntimeError(
            "this process was forked after JAX had started, and JAX would hang in it. Start "
            'workers with "spawn", as in multiprocessing.get_context("spawn")'
        )


def _was_forked_before_import() -> bool:
    """Returns whether Linux shows a forked process in which JAX has started but has no threads."""
    if "cpu" not in xla_bridge._backends:  # whose threads are known to be named "tf_..."
        return False
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        names = [path.read_bytes() for path in Path("/proc/self/task").glob("*/comm")]
    except OSError:
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC) and not any(n.startswith(b"tf_") for n in names)


def _note_fork() -> None:
    """Records, in the child of a fork, whether JAX had started in the parent."""
    global _lost_threads
    _lost_threads = bool(xla_bridge._backends)


_lost_threads = _was_forked_before_import()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
