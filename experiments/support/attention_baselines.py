"""This module runs JAX's own attention functions on the benchmark's inputs, as baselines.

Each gets the cache in its own layout and its mask ready made, so that neither is timed.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from support.kernel_cases import Attention, Call

PAGE = 64  # slots


def dense(case: Attention, implementation: str) -> Call:
    """Returns a call of `jax.nn.dot_product_attention`, with a mask over the whole cache."""
    queries, keys, values, lengths, visible = case.inputs()
    offset = jnp.arange(case.capacity)[None, None, :] - lengths[:, None, None]
    in_block = jnp.take_along_axis(visible, jnp.clip(offset, 0, case.width - 1), axis=-1)
    mask = (offset < 0) | ((offset < case.width) & in_block)

    def attend(*operands: Array) -> Float[Array, "batch width heads dim"]:
        options: dict[str, Any] = {"scale": 1.0, "implementation": implementation}
        return jax.nn.dot_product_attention(*operands[:3], mask=operands[3], **options)

    return attend, (queries, keys[:, 0].swapaxes(1, 2), values[:, 0].swapaxes(1, 2), mask[:, None])


def paged(case: Attention) -> Call:
    """Returns a call of JAX's ragged paged attention, with each row's pages in order."""
    from jax.experimental.pallas.ops.tpu import ragged_paged_attention as library

    queries, keys, values, lengths, _ = case.inputs()
    pairs = jnp.stack([keys[:, 0], values[:, 0]], axis=2).transpose(0, 3, 1, 2, 4)
    pages = pairs.reshape(-1, PAGE, 2 * case.kv_heads, case.dim)
    table = jnp.arange(len(pages), dtype=jnp.int32).reshape(case.batch, -1)
    bounds = jnp.arange(case.batch + 1, dtype=jnp.int32) * case.width
    tokens, rows = queries.reshape(-1, case.heads, case.dim), jnp.array([case.batch], jnp.int32)

    def attend(*operands: Array) -> Float[Array, "batch width heads dim"]:
        return library.ragged_paged_attention(*operands).reshape(queries.shape)

    return attend, (tokens, pages, lengths + case.width, table, bounds, rows)


def baselines(case: Attention) -> dict[str, Callable[[], Call] | str]:
    """Returns, by name, a function that makes each baseline's call, or why it cannot run here."""
    cudnn, ragged = functools.partial(dense, case, "cudnn"), functools.partial(paged, case)
    platform = jax.default_backend()
    on_tpu = "it has no mask for a tree" if case.tree else ragged
    return {
        "dot_product_attention, xla": functools.partial(dense, case, "xla"),
        "dot_product_attention, cudnn": cudnn if platform == "gpu" else "it needs an NVIDIA GPU",
        "ragged_paged_attention": on_tpu if platform == "tpu" else "it needs a TPU",
    }
