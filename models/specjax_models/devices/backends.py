"""Chooses how a model computes: natively on a CPU, with Pallas kernels, or in plain XLA."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

import specjax_kernels
from specjax_kernels import self_test
from specjax_models.devices.forking import require_unforked
from specjax_models.devices.mesh import Placement
from specjax_models.devices.native import build, machine, ops

_VARIANTS = {f"native-{variant.name}": variant for variant in build.VARIANTS}
_TRITON, _MOSAIC = "pallas-triton", "pallas-mosaic-gpu"
_PALLAS = {"tpu": ("pallas-tpu",), "cuda": (_TRITON, _MOSAIC)}
# These wait for every device at each kernel, so no replica may have fewer passes to make.
_IN_LOCKSTEP = ("pallas-tpu-interpret", "pallas-mosaic-gpu-interpret")
_NOWHERE = Placement()
NAMES = ("auto", "native", *_VARIANTS, "pallas", *specjax_kernels.BACKENDS)


@dataclasses.dataclass(frozen=True)
class Backend:
    """A back end that is known to work here."""

    platform: str
    kernels: str  # one of specjax_kernels.BACKENDS
    native: build.Variant | None = None
    placement: Placement = _NOWHERE
    fallback: str | None = None  # attends to a cache that `kernels` cannot serve

    @property
    def name(self) -> str:
        return f"native-{self.native.name}" if self.native else self.kernels

    @property
    def threads(self) -> int:
        """Those that the native kernels run on."""
        return machine.thread_count()

    @property
    def prefill_width(self) -> int:
        """Prompt tokens per pass: enough for arithmetic to outweigh reading the weights."""
        return 64 if self.platform == "cpu" else 256

    def operand_dtype(self, weights: DTypeLike) -> DTypeLike:
        """The type of the cache and of the operands of products. Sums are always float32.

        A native variant with couples rounds its operands itself.
        """
        return jnp.float32 if self.platform == "cpu" or weights == jnp.float32 else jnp.bfloat16

    def attend(
        self,
        queries: Float[Array, "batch width heads dim"],
        keys: Float[Array, "batch layers kv_heads capacity dim"],
        values: Float[Array, "batch layers kv_heads capacity dim"],
        lengths: Int[Array, " batch"],
        visible: Bool[Array, "batch width span"],
        layer: Int[Array, ""] | int,
        *,
        starts: Int[Array, "batch width"] | None = None,
        bias: Float[Array, "#batch width heads capacity"] | None = None,
    ) -> Float[Array, "batch width heads dim"]:
        kernel = (
            functools.partial(ops.attention, variant=self.native)
            if self.native
            else functools.partial(specjax_kernels.verification_attention, backend=self._for(keys))
        )
        return kernel(
            queries, keys, values, lengths, visible, layer=layer, starts=starts, bias=bias
        )

    def _for(self, cache: Float[Array, "*_ capacity dim"]) -> str:
        sizes = {"capacity": cache.shape[-2], "head_size": cache.shape[-1]}
        if self.fallback and specjax_kernels.obstacle(self.kernels, dtype=cache.dtype, **sizes):
            return self.fallback
        return self.kernels


def choose(name: str, placement: Placement = _NOWHERE) -> Backend:
    """The back end for one of `NAMES`, or an error. Only "auto" settles for a slower one."""
    require_unforked()
    mesh = placement.mesh
    platform = _platform(None if mesh is None else mesh.devices.flat[0])
    if name == "auto" and platform in _PALLAS:
        name = "pallas"
    elif name == "auto":
        name = _fastest_on_a_cpu() if platform == "cpu" and mesh is None else "xla"
    if name == "pallas" and platform == "cuda" and _proves_itself(_MOSAIC):
        return Backend(platform, _MOSAIC, placement=placement, fallback=_TRITON)
    if name == "pallas" and platform in _PALLAS:
        name = _PALLAS[platform][0]
    if name == "xla" or name.endswith("-interpret") or name in _PALLAS.get(platform, ()):
        if reason := specjax_kernels.obstacle(name):
            raise ValueError(f"backend {name!r} cannot run: {reason}")
        if name in _IN_LOCKSTEP and mesh is not None:
            placement = dataclasses.replace(placement, splits_rows=False)
        return Backend(platform, name, placement=placement)
    if platform == "cpu" and name.startswith("native"):
        if mesh is not None:
            raise ValueError(f"backend {name!r} is for one CPU device, and cannot take a mesh")
        variant = _VARIANTS.get(name) or build.fastest()
        try:
            build.register(variant)
        except build.BuildError as error:
            raise build.BuildError(f"backend {name!r} is unavailable: {error}") from error
        return Backend(platform, "xla", variant)
    hint = "; use pallas-tpu-interpret or pallas-triton-interpret" if platform == "cpu" else ""
    raise ValueError(f"backend {name!r} cannot run on JAX's {platform} device{hint}")


@functools.cache
def _proves_itself(kernels: str) -> bool:
    """Whether this device has these kernels, and they agree with plain JAX on it."""
    if specjax_kernels.obstacle(kernels):
        return False
    if fault := self_test.fault(kernels):
        warnings.warn(f"{kernels} failed its trial: {fault}; using {_TRITON}", stacklevel=4)
    return not fault


@functools.cache
def _fastest_on_a_cpu() -> str:
    try:
        return choose("native").name
    except build.BuildError as error:
        warnings.warn(f"{error}; using XLA, which is several times slower", stacklevel=4)
        return "xla"


def _platform(device: jax.Device | None) -> str:
    """By default where new arrays go. Older NVIDIA cards and other GPUs count as "gpu"."""
    if device is None:
        with jax.ensure_compile_time_eval():
            device, *_ = jnp.zeros(()).devices()
    if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
        has_triton = float(device.compute_capability) >= 8
        return "cuda" if has_triton else "gpu"
    return device.platform
