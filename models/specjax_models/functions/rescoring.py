"""Keeps a NaN in a user's cache from the tokens that do not attend to it.

Ordinary attention gives a masked slot a weight of zero, and zero times NaN or infinity is NaN. So
one rejected draft can spoil a whole block, and its stale slot can spoil later blocks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from specjax_models.contract.model import Block
from specjax_models.functions.slots import SlotCache

Outputs = Float[Array, "batch width outputs"]


class _Progress(NamedTuple):
    cache: SlotCache
    outputs: Outputs
    waiting: Bool[Array, "batch width"]  # the tokens that have no final output yet
    is_retry: Bool[Array, ""]


def score_with_retries(
    score: Callable[[SlotCache, Block], tuple[Outputs, SlotCache]], cache: SlotCache, block: Block
) -> tuple[Outputs, SlotCache]:
    """Returns `score(cache, block)`, in one pass unless that gives a live token NaN.

    A row with NaN is scored again one token at a time, as plain decoding would, after the slots
    that are not needed have been zeroed. A NaN that remains is the token's own or an ancestor's.
    All passes share one loop, so that `score` is compiled once.
    """
    width = block.tokens.shape[1]

    def one_pass(progress: _Progress) -> _Progress:
        cache, outputs, waiting, is_retry = progress
        shallowest = jnp.where(waiting, block.depth, jnp.iinfo(jnp.int32).max).argmin(axis=1)
        chosen = waiting & (~is_retry | jax.nn.one_hot(shallowest, width, dtype=bool))

        def clear(_: Any, cache: SlotCache) -> SlotCache:
            needed = chosen | (block.live & ~waiting & ~has_nan(outputs))
            seen = (block.visible & needed[:, :, None]).any(axis=1)
            return cache.cleared(waiting.any(axis=1), keep=seen)

        # A loop of at most one turn works in place, where `lax.cond` may copy the cache.
        cache = lax.fori_loop(0, is_retry.astype(jnp.int32), clear, cache)
        found, cache = score(cache, block.replace(visible=block.visible & chosen[:, :, None]))
        spoiled = (chosen & has_nan(found)).any(axis=1, keepdims=True) & ~is_retry
        outputs = jnp.where(chosen[:, :, None], found, outputs)
        return _Progress(cache, outputs, waiting & (spoiled | ~chosen), jnp.array(True))

    like, _ = jax.eval_shape(score, cache, block)
    first = _Progress(cache, jnp.zeros(like.shape, like.dtype), block.live, jnp.array(False))
    last = lax.while_loop(lambda progress: progress.waiting.any(), one_pass, first)
    return last.outputs, last.cache


def has_nan(outputs: Outputs) -> Bool[Array, "batch width"]:
    """Returns whether each token's outputs hold NaN. Minus infinity is a valid logit."""
    return jnp.isnan(outputs).any(axis=2)
