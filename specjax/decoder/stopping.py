"""This module cuts a rule's decision at the first stop, before anything is published."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from specjax.core import Draft, Scores, State, Status
from specjax.decoder import stop_strings
from specjax.rules import Decision
from specjax.sampling.penalties import end_ids
from specjax_models import Block, Card


class Outcome(struct.PyTreeNode):
    """An `Outcome` is what a round publishes in each row. `RoundInfo` describes its fields."""

    tokens: Int[Array, "batch k+1"]
    count: Int[Array, " batch"]
    proposed: Int[Array, " batch"]
    probes: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    status: Int[Array, " batch"]


def stop(state: State, draft: Draft, scores: Scores, decision: Decision, card: Card) -> Outcome:
    """Returns the decided tokens, cut at the first stop token or stop string, or at the budget.

    A row that reaches logits which are no distribution publishes nothing, and halts.
    """
    block, fault = scores.block, scores.fault
    index, path = jnp.arange(fault.shape[1], dtype=jnp.int32)[None, :], decision.nodes
    drafts = jnp.roll(jnp.take_along_axis(block.tokens, path, axis=1), -1, axis=1)
    tokens = jnp.where(index < decision.accepted[:, None], drafts, decision.token[:, None])

    is_end = (tokens[:, :, None] == end_ids(state.settings, card)[:, None, :]).any(axis=2)
    if (strings := state.settings.stop_bytes) is not None:
        is_end |= stop_strings.completed(
            strings, state.settings.starts_text, state.history, tokens, card
        )
    after_end = jnp.cumsum(is_end, axis=1) > is_end
    kept = (index <= decision.accepted[:, None]) & (index < state.remaining[:, None]) & ~after_end
    met = jnp.where(kept, jnp.take_along_axis(fault, path, axis=1), Status.RUNNING)
    first_fault = jnp.take_along_axis(met, (met > 0).argmax(axis=1, keepdims=True), axis=1)[:, 0]
    faulty = first_fault != Status.RUNNING
    kept &= ~faulty[:, None]

    count = kept.sum(axis=1, dtype=jnp.int32)
    status = jnp.select(
        [~state.running, faulty, (kept & is_end).any(axis=1), count == state.remaining],
        [state.status, first_fault, Status.STOP, Status.LENGTH],
        Status.RUNNING,
    ).astype(jnp.int32)
    return Outcome(
        tokens=jnp.where(kept, tokens, -1).astype(jnp.int32),
        count=count,
        proposed=counted(draft, block, count, status).sum(axis=1, dtype=jnp.int32),
        probes=draft.size - draft.count,
        accepted=jnp.minimum(decision.accepted, count).astype(jnp.int32),
        status=status,
    )


def counted(
    draft: Draft, block: Block, count: Int[Array, " batch"], status: Int[Array, " batch"]
) -> Bool[Array, "batch k"]:
    """Returns a mask of the drafts that were verified and do not lie past a stop."""
    before_stop = (status == Status.RUNNING)[:, None] | (block.depth[:, 1:] <= count[:, None])
    return draft.drafted & before_stop
