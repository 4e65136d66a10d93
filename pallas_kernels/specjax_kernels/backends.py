"""This module names the kernels' back ends, and says which inputs each can serve."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.backend import get_default_device
from jax.typing import DTypeLike
from jaxtyping import Array, Float

_Result = TypeVar("_Result")

BACKENDS = (
    "xla",
    "pallas-tpu",
    "pallas-triton",
    "pallas-mosaic-gpu",
    "pallas-tpu-interpret",
    "pallas-triton-interpret",
    "pallas-mosaic-gpu-interpret",
)
#: The TPU and Mosaic GPU kernels copy whole blocks, and no block may straddle the end of a ring.
#: They therefore take only rings whose capacity is a multiple of this.
RING_MULTIPLE = 128


def obstacle(
    backend: str,
    *,
    dtype: DTypeLike | None = None,
    head_size: int | None = None,
    capacity: int | None = None,
    ring: bool = False,
) -> str | None:
    """Returns the reason why `backend` cannot run here on such a K/V cache, or None if it can.

    An argument that is left out is not checked. Mosaic GPU has limits of its own, and shares with
    the TPU kernels a limit on the capacity of a `ring`.
    """
    copies_blocks = "tpu" in backend or "mosaic-gpu" in backend
    if ring and copies_blocks and capacity is not None and capacity % RING_MULTIPLE:
        return f"it takes a ring whose capacity is a multiple of {RING_MULTIPLE}, not {capacity}"
    if "mosaic-gpu" not in backend:
        return None
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs jax 0.11.2 or later, and this is {jax.__version__}"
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


def parse(
    backend: str, cache: Float[Array, "*_ capacity dim"] | None = None, ring: bool = False
) -> tuple[str, bool]:
    """Returns the kernel that a back end's name selects, such as "tpu", and whether to interpret.

    Raises:
        ValueError: If the name is unknown, or the back end cannot run here or on this `cache`.
    """
    if backend not in BACKENDS:
        raise ValueError(f"unknown kernel back end {backend!r}; choose from {', '.join(BACKENDS)}")
    if cache is None:
        reason = obstacle(backend)
    else:
        capacity, dim = cache.shape[-2:]
        reason = obstacle(backend, dtype=cache.dtype, head_size=dim, capacity=capacity, ring=ring)
    if reason:
        other = "xla" if "tpu" in backend else "pallas-triton"
        raise ValueError(f"kernel back end {backend!r} cannot run: {reason}; use {other}")
    kernel = backend.removeprefix("pallas-").removesuffix("-interpret")
    return kernel, backend.endswith("-interpret")


def traced_once(function: Callable[..., _Result], **static: Any) -> Callable[..., _Result]:
    """Returns `function` with these static keywords, under a `jax.jit` of its own.

    All the layers of a model then share one trace and one lowering of a kernel.
    """
    return functools.partial(jax.jit(function, static_argnames=tuple(static)), **static)


def kernel_module(operation: str, kernel: str) -> ModuleType:
    """Imports and returns the module for one `kernel`, such as "tpu", of an operation's package.

    Each is imported only when it is used, since the Pallas back ends are slow to import.
    """
    return importlib.import_module(f"{operation}.{kernel.replace('-', '_')}")
