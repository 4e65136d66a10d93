"""This module scores a block with a user's function, and keeps one token's NaN from the others.

Ordinary attention gives a masked slot a weight of zero, and zero times NaN or infinity is NaN. So
one rejected draft can spoil a whole block, and its stale slot can spoil later blocks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax_models.contract.model import Block
from specjax_models.functions.slots import SlotCache

Outputs = Float[Array, "batch width outputs"]
_Carry = tuple[Outputs, Bool[Array, "batch width"]]


class _Progress(NamedTuple):
    """`_Progress` is the loop state of `score_with_retries`."""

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
            needed = chosen | (block.live & ~waiting & ~_has_nan(outputs))
            seen = (block.visible & needed[:, :, None]).any(axis=1)
            return cache.cleared(waiting.any(axis=1), keep=seen)

        # This loop runs once or not at all. Unlike `lax.cond`, it never copies the cache.
        cache = lax.fori_loop(0, is_retry.astype(jnp.int32), clear, cache)
        found, cache = score(cache, block.replace(visible=block.visible & chosen[:, :, None]))
        spoiled = (chosen & _has_nan(found)).any(axis=1, keepdims=True) & ~is_retry
        outputs = jnp.where(chosen[:, :, None], found, outputs)
        return _Progress(cache, outputs, waiting & (spoiled | ~chosen), jnp.array(True))

    like, _ = jax.eval_shape(score, cache, block)
    first = _Progress(cache, jnp.zeros(like.shape, like.dtype), block.live, jnp.array(False))
    last = lax.while_loop(lambda progress: progress.waiting.any(), one_pass, first)
    return last.outputs, last.cache


def recompute(
    apply: Callable[[Int[Array, "batch length"]], Float[Array, "batch length outputs"]],
    text: Int[Array, "batch length"],
    length: Int[Array, " batch"],
    block: Block,
) -> Float[Array, "batch width outputs"]:
    """Returns a block's outputs from a function that has no cache and takes only whole texts.

    Each pass runs `apply` on `text[:length]` followed by one branch of the block. So a chain takes
    one pass, and a tree takes one for each leaf.

    A NaN may have leaked back from a later token, since a mask's zero does not silence it. So a
    token whose outputs hold NaN is scored again, in a pass in which it is the last.

    The compiler drops the loop where nothing reads its result, so a prefill costs no pass.
    """
    (batch, width), end = block.tokens.shape, text.shape[1]
    rows, positions = jnp.arange(batch)[:, None], length[:, None] + block.depth
    committed = jnp.where(jnp.arange(end)[None, :] < length[:, None], text, 0)

    def score_one_branch(carry: _Carry) -> _Carry:
        outputs, waiting = carry
        leaf = jnp.where(waiting, block.depth, -1).argmax(axis=1)
        branch = block.visible[rows[:, 0], leaf]
        at = rows, jnp.where(branch, positions, end)
        found = apply(committed.at[at].set(block.tokens, mode="drop"))[rows, positions]
        is_final = branch & (~_has_nan(found) | jax.nn.one_hot(leaf, width, dtype=bool))
        return jnp.where((branch & waiting)[:, :, None], found, outputs), waiting & ~is_final

    like = jax.eval_shape(apply, text)
    first = jnp.zeros((batch, width, like.shape[2]), like.dtype), block.live
    return lax.while_loop(lambda carry: carry[1].any(), score_one_branch, first)[0]


def _has_nan(outputs: Outputs) -> Bool[Array, "batch width"]:
    """Returns whether each token's outputs hold NaN. Minus infinity is a valid logit."""
    return jnp.isnan(outputs).any(axis=2)
