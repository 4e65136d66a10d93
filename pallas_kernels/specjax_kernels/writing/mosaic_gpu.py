"""This module writes to a K/V cache in one Mosaic GPU kernel, with a program a token and layer."""

# mypy: disable-error-code="attr-defined, call-arg"
# (The oldest JAX that the package supports has an earlier Mosaic GPU API.)

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels.writing.reference import Buffer, places


def write(
    keys: Buffer,
    values: Buffer,
    lengths: Int[Array, " batch"],
    new_keys: Float[Array, "batch width written kv_heads dim"],
    new_values: Float[Array, "batch width written kv_heads dim"],
    live: Bool[Array, "batch width"],
    layer: Int[Array, ""],
    *,
    ring: bool,
    interpret: bool,
) -> tuple[Buffer, Buffer]:
    """Returns `reference.write`, computed in place by the Mosaic GPU kernel."""
    capacity, axes = keys.shape[3], ("row", "token", "index")

    def kernel(where: Any, first: Any, new: Any, *refs: Any) -> None:
        *buffers, staged, arrived = refs
        row, token, index = map(lax.axis_index, axes)
        place = where[row, token]

        @pl.when(place < capacity)
        def _() -> None:
            plgpu.copy_gmem_to_smem(new.at[row, token, index], staged, arrived)
            plgpu.barrier_wait(arrived)
            for part, buffer in enumerate(buffers):
                plgpu.copy_smem_to_gmem(staged.at[part], buffer.at[row, first[0] + index, :, place])
            plgpu.wait_smem_to_gmem(0)

    new = jnp.stack([new_keys, new_values], axis=3)  # so that XLA prepares both in one launch
    key_ref, value_ref = jax.new_ref(keys), jax.new_ref(values)
    plgpu.kernel(
        kernel,
        scratch_types=[plgpu.SMEM(new.shape[3:], new.dtype), plgpu.Barrier()],
        grid=new.shape[:3],
        grid_names=axes,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        kernel_name="write_cache",
    )(places(lengths, live, capacity, ring), layer[None], new, key_ref, value_ref)
    return jax.freeze(key_ref), jax.freeze(value_ref)
