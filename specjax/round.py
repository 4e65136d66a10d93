"""The round: draft, verify, process, accept, stop, publish. All decoding is this one function."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from specjax.decoder import Decoder
from specjax.drafters import Context, Draft
from specjax.processing import is_distribution, process
from specjax.randomness import Purpose, Stream
from specjax.rules import Decision
from specjax.state import State, Status, Tally
from specjax_models import Block, Cache


class RoundInfo(struct.PyTreeNode):
    """What a round did in each row. Nothing after a stop is counted.

    Attributes:
        tokens: The `count` tokens that were published, and then -1.
        proposed: The drafts that were verified.
        accepted: The drafts that were published. Any further token is a correction or a bonus.
        status: The row's `Status` after the round.
    """

    tokens: Int[Array, "batch k+1"]
    count: Int[Array, " batch"]
    proposed: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    status: Int[Array, " batch"]


@jax.jit
def step(decoder: Decoder, state: State) -> tuple[State, RoundInfo]:
    """Runs one round, in which each running row publishes from 1 to k + 1 tokens.

    It is pure and leaves `state` intact, so the same state always gives the same round. It can be
    the body of `lax.scan`; a finished row is left as it is.
    """
    target, drafter = decoder.target, decoder.drafter
    proposal, acceptance, terminal = streams(decoder, state)

    before = context(decoder, state)
    draft, drafter_state = drafter.propose(state.drafter, before, proposal)
    draft = conform(draft, before)

    block = draft.block(state.frontier, state.running)
    features, cache = target.extend(state.cache, block)
    logits = target.logits(features, block.live)

    p = process(logits, state.settings)
    decision = decoder.rule.decide(p, draft, acceptance, terminal)

    info = stop(decoder, state, block, decision, is_distribution(logits))
    state = publish(decoder, state, cache, decision, info)
    return state.replace(drafter=drafter.observe(drafter_state, context(decoder, state))), info


def streams(decoder: Decoder, state: State) -> list[Stream]:
    kernels = decoder.target.backend.kernels
    return [Stream(state.key, state.counters[:, purpose], purpose, kernels) for purpose in Purpose]


def context(decoder: Decoder, state: State) -> Context:
    # One draft fewer would fill the budget too, but the last token would then take other draws,
    # and a shorter budget would not give a prefix of a longer one's text.
    limit = jnp.minimum(state.settings.k, state.remaining)
    vocab_size = decoder.target.card.vocab_size
    return Context(state.tokens, state.length, state.settings, limit, decoder.k, vocab_size)


def conform(draft: Draft, context: Context) -> Draft:
    """Checks a drafter's shapes where they enter the round, and holds it to the limit."""
    batch, k = len(context.length), context.k
    shapes = {
        "tokens": (batch, k),
        "count": (batch,),
        "logits": (batch, k, context.vocab_size),
        "parents": (batch, k),
    }
    for name, shape in shapes.items():
        if (array := getattr(draft, name)) is not None and jnp.shape(array) != shape:
            raise ValueError(f"the drafter gave {name} of shape {jnp.shape(array)}, not {shape}")
    count = jnp.clip(draft.count, 0, context.limit)
    return draft.replace(tokens=draft.tokens.astype(jnp.int32), count=count.astype(jnp.int32))


def stop(
    decoder: Decoder,
    state: State,
    block: Block,
    decision: Decision,
    sound: Bool[Array, "batch k+1"],
) -> RoundInfo:
    """Cuts the decided tokens at the first EOS or at the budget, whichever comes first."""
    index = jnp.arange(decoder.k + 1, dtype=jnp.int32)[None, :]
    path = index if decision.path is None else decision.path
    drafts = jnp.roll(jnp.take_along_axis(block.tokens, path, axis=1), -1, axis=1)
    tokens = jnp.where(index < decision.accepted[:, None], drafts, decision.token[:, None])

    is_eos = jnp.isin(tokens, jnp.array(decoder.target.card.eos_ids, jnp.int32))
    after_eos = jnp.cumsum(is_eos, axis=1) > is_eos
    kept = (index <= decision.accepted[:, None]) & (index < state.remaining[:, None]) & ~after_eos
    faulty = (kept & ~jnp.take_along_axis(sound, path, axis=1)).any(axis=1)
    kept &= ~faulty[:, None]

    count = kept.sum(axis=1, dtype=jnp.int32)
    status = jnp.select(
        [~state.running, faulty, (kept & is_eos).any(axis=1), count == state.remaining],
        [state.status, Status.BAD_LOGITS, Status.STOP, Status.LENGTH],
        Status.RUNNING,
    ).astype(jnp.int32)
    horizon = jnp.where(status == Status.RUNNING, decoder.k, count)
    verified = block.live[:, 1:] & (block.depth[:, 1:] <= horizon[:, None])
    return RoundInfo(
        tokens=jnp.where(kept, tokens, -1).astype(jnp.int32),
        count=count,
        proposed=verified.sum(axis=1, dtype=jnp.int32),
        accepted=jnp.minimum(decision.accepted, count).astype(jnp.int32),
        status=status,
    )


def publish(
    decoder: Decoder, state: State, cache: Cache, decision: Decision, info: RoundInfo
) -> State:
    """Moves the output, the cache's length, the counters and the generation together."""
    rows, index = jnp.arange(len(info.count)), jnp.arange(decoder.k + 1)[None, :]
    slots = jnp.where(info.tokens >= 0, state.length[:, None] + index, state.tokens.shape[1])
    length, moved = state.length + info.count, info.count > 0
    draws = [state.settings.k, decision.draws[rows, info.count - 1], info.count > info.accepted]
    position, tally = index[:, :-1], state.tally
    return state.replace(
        tokens=state.tokens.at[rows[:, None], slots].set(info.tokens, mode="drop"),
        length=length,
        cache=decoder.target.commit(cache, length - 1, decision.path),
        counters=state.counters + moved[:, None] * jnp.stack(draws, axis=1, dtype=jnp.int32),
        generation=state.generation + moved,
        status=info.status,
        tally=Tally(
            tally.proposed + info.proposed,
            tally.tested + (position < jnp.minimum(info.proposed, info.count)[:, None]),
            tally.accepted + (position < info.accepted[:, None]),
        ),
    )
