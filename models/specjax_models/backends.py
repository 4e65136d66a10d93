"""Chooses how a model computes: natively on a CPU, with Pallas kernels, or in plain XLA."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

import specjax_kernels
from specjax_models.native import build, machine, ops
from specjax_models.placement import Placement, whole_on_each_device

_VARIANTS = {f"native-{variant.name}": variant for variant in build.VARIANTS}
_PALLAS = {"tpu": "pallas-tpu", "cuda": "pallas-triton"}
_NOWHERE = Placement()
NAMES = ("auto", "native", *_VARIANTS, "pallas", *specjax_kernels.BACKENDS)


@dataclasses.dataclass(frozen=True)
class Backend:
    """A back end that is known to work here."""

    platform: str
    kernels: str  # one of specjax_kernels.BACKENDS
    native: build.Variant | None = None
    placement: Placement = _NOWHERE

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
        function = (
            functools.partial(ops.attention, variant=self.native)
            if self.native
            else functools.partial(specjax_kernels.verification_attention, backend=self.kernels)
        )

        def kernel(layer: Array, starts: Array | None, bias: Array | None, *arrays: Array) -> Array:
            return function(*arrays, layer=layer, starts=starts, bias=bias)

        on, arrays = self.placement, (queries, keys, values, lengths, visible)
        rows, heads = P(on.rows(len(queries))), P(on.rows(len(queries)), None, on.heads)
        biases = P() if bias is None else P(on.rows(len(bias)), None, on.heads)
        specs = (P(), rows, biases, heads, heads, heads, rows, rows)
        if on.mesh is None and self.kernels != "xla":
            return whole_on_each_device(kernel)(layer, starts, bias, *arrays)
        return on.per_shard(kernel, specs, heads)(layer, starts, bias, *arrays)

    def sample(
        self,
        keys: UInt32[Array, "batch 2"],
        p: Float[Array, "batch vocab"],
        q: Float[Array, "batch vocab"] | Int[Array, " batch"] | None = None,
        weight: Float[Array, " batch"] | float = 1.0,
    ) -> Int[Array, " batch"]:
        """`specjax_kernels.sample_residual`, with each replica drawing for its own rows."""

        def kernel(keys: Array, p: Array, q: Array | None, weight: Array) -> Array:
            return specjax_kernels.sample_residual(keys, p, q, weight=weight, backend=self.kernels)

        rows = P(self.placement.rows(len(p)))
        weights = jnp.broadcast_to(weight, len(p))
        return self.placement.per_shard(kernel, rows, rows)(keys, p, q, weights)


def choose(name: str, placement: Placement = _NOWHERE) -> Backend:
    """The back end for one of `NAMES`, or an error. Only "auto" settles for a slower one."""
    mesh = placement.mesh
    platform = _platform(None if mesh is None else mesh.devices.flat[0])
    if name == "auto":
        name = _PALLAS.get(platform, "xla") if mesh or platform != "cpu" else _fastest_on_a_cpu()
    if name == "xla" or name.endswith("-interpret"):
        return Backend(platform, name, placement=placement)
    if platform in _PALLAS and name in ("pallas", _PALLAS[platform]):
        return Backend(platform, _PALLAS[platform], placement=placement)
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
