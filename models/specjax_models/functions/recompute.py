"""Scoring a block with a function that knows only whole texts. Its cache is the tokens."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax_models.contract.model import Block
from specjax_models.functions.rescoring import has_nan

_Carry = tuple[Float[Array, "batch width outputs"], Bool[Array, "batch width"]]


def recompute(
    apply: Callable[[Int[Array, "batch length"]], Float[Array, "batch length outputs"]],
    text: Int[Array, "batch length"],
    length: Int[Array, " batch"],
    block: Block,
) -> Float[Array, "batch width outputs"]:
    """The block's outputs after `text[:length]`: one pass for a chain, and one a leaf for a tree.

    A NaN may have leaked back from a later token, since a mask's zero does not silence it. So a
    token whose outputs hold NaN waits for a pass in which it is the last.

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
        is_final = branch & (~has_nan(found) | jax.nn.one_hot(leaf, width, dtype=bool))
        return jnp.where((branch & waiting)[:, :, None], found, outputs), waiting & ~is_final

    like = jax.eval_shape(apply, text)
    first = jnp.zeros((batch, width, like.shape[2]), like.dtype), block.live
    return lax.while_loop(lambda carry: carry[1].any(), score_one_branch, first)[0]
