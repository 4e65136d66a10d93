"""This module keeps a long sweep over methods from running out of room for compiled code."""

import contextlib
import gc
from pathlib import Path

import jax

_FULL = 0.7
_LIMIT, _USED = Path("/proc/sys/vm/max_map_count"), Path("/proc/self/maps")


def make_room() -> None:
    """Drops JAX's compiled programs if Linux is about to refuse more.

    A round compiled for a CPU takes about a thousand memory mappings, JAX keeps every one, and XLA
    crashes at the system's limit, which is usually 65,530.
    """
    with contextlib.suppress(OSError, ValueError):
        if _USED.read_bytes().count(b"\n") > _FULL * int(_LIMIT.read_text()):
            jax.clear_caches()
            gc.collect()
