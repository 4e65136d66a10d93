"""The round: draft, verify, process, accept, stop, publish. All decoding is this one function.

Each stage hands on the successor state as far as it is built. The transaction and the profile
call these same stages one at a time.
"""

import jax
import jax.numpy as jnp

from specjax.core.context import Feedback
from specjax.core.draft import Draft
from specjax.core.randomness import Purpose, logged_uniforms
from specjax.core.scores import Scores
from specjax.core.state import State, Tally
from specjax.decoder.decoder import Decoder
from specjax.decoder.stopping import stop
from specjax.log import RoundInfo, record
from specjax.rules import Decision
from specjax_models.nn.per_device import per_device


@jax.jit
@per_device
def step(decoder: Decoder, state: State) -> tuple[State, RoundInfo]:
    """Runs one round, in which each running row publishes from 1 to k + 1 tokens.

    It is pure and leaves `state` intact, so the same state always gives the same round. It can be
    the body of `lax.scan`; a finished row is left as it is.
    """
    decoder.require_fit(state)
    state, draft = propose(decoder, state)
    state, scores = verify(decoder, state, draft)
    decision, info = decide(decoder, state, draft, scores)
    state = commit_cache(decoder, state, decision, info)
    state = commit_output(decoder, state, decision, info)
    return prepare(decoder, state, scores, decision, info), info


def propose(decoder: Decoder, state: State) -> tuple[State, Draft]:
    state = decoder.halt_stale(state)
    context, stream = decoder.context(state), decoder.stream(state, decoder.rule.proposals)
    draft, drafter_state = decoder.drafter.propose(state.drafter, context, stream)
    cache = state.cache if draft.cache is None else draft.cache
    return state.replace(drafter=drafter_state, cache=cache), draft.conformed(context)


def verify(decoder: Decoder, state: State, draft: Draft) -> tuple[State, Scores]:
    """One target pass, whose slots are provisional. Each row of p has its own history."""
    block = draft.block(state.frontier, state.running)
    raw, hidden, cache = decoder.layout.verify(decoder.target, state, block, decoder.reads)
    logits = decoder.target_policy(state).adjust_block(raw, draft.tokens, draft.parent_nodes)
    return state.replace(cache=cache), Scores.of(block, raw, logits, state.settings, hidden)


def decide(
    decoder: Decoder, state: State, draft: Draft, scores: Scores
) -> tuple[Decision, RoundInfo]:
    """The rule's verdict, and what is left of it after the first stop."""
    decoder.rule.require_shape(is_tree=draft.parents is not None)
    acceptance = decoder.stream(state, Purpose.ACCEPTANCE)
    terminal = decoder.stream(state, Purpose.TERMINAL)
    decision = decoder.rule.decide(scores, draft, acceptance, terminal).conformed(scores.p)
    outcome = stop(state, draft, scores, decision, decoder.target.card)
    uniforms = logged_uniforms(acceptance, decoder.k, scores.p.dtype)
    return decision, record(outcome, draft, scores, decision, uniforms)


def commit_cache(decoder: Decoder, state: State, decision: Decision, info: RoundInfo) -> State:
    """Keeps the slots of every published token but the last, in either layout."""
    slots = None if decision.path is None else decoder.layout.slots(decision.path)
    cache = decoder.target.commit(state.cache, state.length + info.count - 1, slots)
    return state.replace(cache=cache)


def commit_output(decoder: Decoder, state: State, decision: Decision, info: RoundInfo) -> State:
    """Moves the output, the processors, the counters and the generation together."""
    rows, index = jnp.arange(len(info.count)), jnp.arange(decoder.k + 1)[None, :]
    slots = jnp.where(info.tokens >= 0, state.length[:, None] + index, state.tokens.shape[1])
    draws, moved = [state.settings.k, *decision.spent(info.count)], info.count > 0
    return decoder.advance_processors(state, info.tokens).replace(
        tokens=state.tokens.at[rows[:, None], slots].set(info.tokens, mode="drop"),
        length=state.length + info.count,
        counters=state.counters + moved[:, None] * jnp.stack(draws, axis=1, dtype=jnp.int32),
        generation=state.generation + moved,
        status=info.status,
        tally=_tally_after(state.tally, info),
    )


def prepare(
    decoder: Decoder, state: State, scores: Scores, decision: Decision, info: RoundInfo
) -> State:
    """The controller, the drafter and the layout catch up with what was published."""
    verdict = (decision.nodes, info.accepted, info.rejected, info.count)
    state = decoder.observe(state, Feedback(scores.block, scores.raw, *verdict), scores.hidden)
    return decoder.layout.prepare(decoder.target, state, decoder.reads)


def _tally_after(tally: Tally, info: RoundInfo) -> Tally:
    depth = jnp.arange(tally.tested.shape[1])[None, :]
    return Tally(
        proposed=tally.proposed + info.proposed,
        probes=tally.probes + info.probes,
        tested=tally.tested + (depth < (info.accepted + info.rejected)[:, None]),
        accepted=tally.accepted + (depth < info.accepted[:, None]),
    )
