"""T5's positions (Raffel et al., 2020): a learned bias for each head and bucket of distances."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax_models.nn.architecture import Encoder
from specjax_models.nn.layers import Linear


def relative_bias(
    table: Linear, offsets: Int[Array, "batch width capacity"], encoder: Encoder, *, causal: bool
) -> Float[Array, "batch width heads capacity"]:
    """The bias for keys that lie `offsets` positions after their query."""
    reach = min(encoder.max_distance, offsets.shape[-1])
    by_offset = table.lookup(jnp.asarray(buckets(np.arange(-reach, reach + 1), encoder, causal)))
    heads = jnp.arange(by_offset.shape[1])[None, None, :, None]
    return by_offset.T[heads, reach + jnp.clip(offsets, -reach, reach)[:, :, None, :]]


def buckets(
    offsets: Int[np.ndarray, " n"], encoder: Encoder, causal: bool
) -> Int[np.ndarray, " n"]:
    """Each direction gives half its buckets to single distances, and widens the rest in ratio."""
    count = encoder.buckets if causal else encoder.buckets // 2
    distance, near = np.maximum(-offsets, 0) if causal else np.abs(offsets), count // 2
    # Some distances lie on the edge of a bucket, so this rounds as training did: to float32.
    ratio = np.maximum(distance, near).astype(np.float32) / near
    share = np.log(ratio, dtype=np.float64).astype(np.float32) / math.log(
        encoder.max_distance / near
    )
    far = np.minimum(near + (share * (count - near)).astype(np.int32), count - 1)
    return np.where(distance < near, distance, far) + (0 if causal else count * (offsets > 0))
