"""Chooses how a model computes: natively on a CPU, with Pallas kernels, or in plain XLA."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

import specjax_kernels
from specjax_models.native import build, machine, ops

_VARIANTS = {f"native-{variant.name}": variant for variant in build.VARIANTS}
_PALLAS = {"tpu": "pallas-tpu", "cuda": "pallas-triton"}
NAMES = ("auto", "native", *_VARIANTS, "pallas", *specjax_kernels.BACKENDS)


@dataclasses.dataclass(frozen=True)
class Backend:
    """A back end that is known to work here."""

    platform: str
    kernels: str  # one of specjax_kernels.BACKENDS
    native: build.Variant | None = None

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
            else functools.partial(specjax_kernels.verification_attention, backend=self.kernels)
        )
        return kernel(
            queries, keys, values, lengths, visible, layer=layer, starts=starts, bias=bias
        )


def choose(name: str) -> Backend:
    """The back end for one of `NAMES`, or an error. Only "auto" settles for a slower one."""
    platform = _platform()
    if name == "auto":
        return _fastest(platform)
    if name == "xla" or name.endswith("-interpret"):
        return Backend(platform, name)
    if platform in _PALLAS and name in ("pallas", _PALLAS[platform]):
        return Backend(platform, _PALLAS[platform])
    if platform == "cpu" and name.startswith("native"):
        variant = _VARIANTS.get(name) or build.fastest()
        try:
            build.register(variant)
        except build.BuildError as error:
            raise build.BuildError(f"backend {name!r} is unavailable: {error}") from error
        return Backend(platform, "xla", variant)
    hint = "; use pallas-tpu-interpret or pallas-triton-interpret" if platform == "cpu" else ""
    raise ValueError(f"backend {name!r} cannot run on JAX's {platform} device{hint}")


@functools.cache
def _fastest(platform: str) -> Backend:
    if platform != "cpu":
        return Backend(platform, _PALLAS.get(platform, "xla"))
    try:
        return choose("native")
    except build.BuildError as error:
        warnings.warn(f"{error}; using XLA, which is several times slower", stacklevel=4)
        return Backend(platform, "xla")


def _platform() -> str:
    """The platform that new arrays go to. Older NVIDIA cards and other GPUs count as "gpu"."""
    with jax.ensure_compile_time_eval():
        device, *_ = jnp.zeros(()).devices()
    if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
        has_triton = float(device.compute_capability) >= 8
        return "cuda" if has_triton else "gpu"
    return device.platform
