"""This module names the kernels' back ends, and says which inputs each can serve."""

import importlib
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.extend.backend import get_default_device
from jax.typing import DTypeLike
from jaxtyping import Array, Float

BACKENDS = (
    "xla",
    "pallas-tpu",
    "pallas-triton",
    "pallas-mosaic-gpu",
    "pallas-tpu-interpret",
    "pallas-triton-interpret",
    "pallas-mosaic-gpu-interpret",
)


def obstacle(
    backend: str,
    *,
    dtype: DTypeLike | None = None,
    head_size: int | None = None,
    capacity: int | None = None,
) -> str | None:
    """Returns the reason why `backend` cannot run here on such a K/V cache, or None if it can.

    An argument that is left out is not checked. Only Mosaic GPU has limits of its own.
    """
    if "mosaic-gpu" not in backend:
        return None
    if jax.__version_info__ < (0, 12, 1):
        return f"it needs jax 0.12.1 or later, and this is {jax.__version__}"
    capability = getattr(get_default_device(), "compute_capability", "9.0")
    if capability != "9.0" and not backend.endswith("-interpret"):
        return f"it needs a Hopper GPU, of compute capability 9.0, and this one has {capability}"
    if dtype is not None and jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the tensor cores would round a {jnp.dtype(dtype)} cache"
    if head_size not in (None, 64, 128, 256):
        return f"it takes heads of size 64, 128 or 256, not {head_size}"
    if capacity is not None and capacity % 8:
        return f"it takes a cache whose capacity is a multiple of 8, not {capacity}"
    return None


def parse(backend: str, cache: Float[Array, "*_ capacity dim"] | None = None) -> tuple[str, bool]:
    """Returns the kernel that a back end's name selects, such as "tpu", and whether to interpret.

    Raises:
        ValueError: If the name is unknown, or the back end cannot run here or on this `cache`.
    """
    if backend not in BACKENDS:
        raise ValueError(f"unknown kernel back end {backend!r}; choose from {', '.join(BACKENDS)}")
    if cache is None:
        reason = obstacle(backend)
    else:
        capacity, head_size = cache.shape[-2:]
        reason = obstacle(backend, dtype=cache.dtype, head_size=head_size, capacity=capacity)
    if reason:
        raise ValueError(f"kernel back end {backend!r} cannot run: {reason}; use pallas-triton")
    kernel = backend.removeprefix("pallas-").removesuffix("-interpret")
    return kernel, backend.endswith("-interpret")


def kernel_module(operation: str, kernel: str) -> ModuleType:
    """Imports and returns the module for one `kernel`, such as "tpu", of an operation's package.

    Each is imported only when it is used, since the Pallas back ends are slow to import.
    """
    return importlib.import_module(f"{operation}.{kernel.replace('-', '_')}")
