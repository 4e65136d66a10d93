"""The back ends that the kernels' tests run."""

import sys

import jax
import pytest

from specjax_kernels import obstacle

_ON_HARDWARE = {"tpu": ["pallas-tpu"], "gpu": ["pallas-triton", "pallas-mosaic-gpu"]}
_RACES = [
    ("jax._src.pallas.mosaic.interpret.interpret_pallas_call", "races"),
    ("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks", "_races"),
]
_NAMES = [
    *(f"pallas-{kernel}-interpret" for kernel in ("tpu", "triton", "mosaic-gpu")),
    *_ON_HARDWARE.get(jax.default_backend(), []),
]


def races_found():
    """Whether an interpreter found a race in its latest kernel. It would only print one."""
    records = (
        getattr(sys.modules[module], name) for module, name in _RACES if module in sys.modules
    )
    return any(record is not None and record.races_found for record in records)


def where_it_runs(backend, *values, marks=()):
    """A test's parameters, which are skipped if this JAX or GPU is not one for the back end."""
    reason = obstacle(backend)
    skip = pytest.mark.skipif(reason is not None, reason=f"{backend}: {reason}")
    return pytest.param(backend, *values, marks=[skip, *marks])


KERNELS = [where_it_runs(name) for name in _NAMES]
MOSAIC = [where_it_runs(name) for name in _NAMES if "mosaic" in name]
FLOAT32 = [name for name in _NAMES if "mosaic" not in name]  # these take any cache
