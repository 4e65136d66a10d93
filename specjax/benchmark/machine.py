"""This module describes the hardware that a timing was taken on."""

import contextlib
import platform
import re
from pathlib import Path
from typing import Any

import jax

from specjax_models import Model


def hardware(target: Model) -> dict[str, Any]:
    """Returns the CPU, thread count, system, device, mesh and back end that a model runs on."""
    mesh = target.backend.placement.mesh
    device = jax.devices()[0] if mesh is None else mesh.devices.flat[0]
    return {
        "cpu": _cpu_name(),
        "cores": target.backend.threads,
        "system": f"{platform.system()} {platform.machine()}",
        "device": device.device_kind,
        "mesh": None if mesh is None else dict(mesh.shape),
        "backend": target.backend.name,
    }


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
