"""The proposal check: drafts from fixed states under many keys, against the q that they report.

Put the tokens in any order, and lay their probabilities under q end to end from 0 to 1. If a token
was drawn from q, a random point of its own stretch is uniform on [0, 1], whatever q is. The number
of such points below a cut is therefore binomial, even where q changes with the earlier drafts and
no token is ever drawn twice. Each position of the draft is tested apart, because a rule may give
two branches of a tree the same noise.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from specjax.checker.harness import Harness, take
from specjax.checker.report import Finding, described, settings_of
from specjax.checker.statistical import FALSE_ALARM, POWER, detectable_error, rejects
from specjax.core.draft import Draft
from specjax.core.randomness import Chance, Purpose, Stream
from specjax.core.state import State
from specjax.decoder.decoder import Decoder
from specjax.round import propose
from specjax_models.nn.per_device import per_device

#: What `_points` measures. The third order finds any set of tokens that is drawn too often.
VIEWS = (
    "in the order of their ids",
    "from the least likely to the likeliest",
    "from the least to the most overdrawn so far",
    "in the order of their ids, counted on from the parent draft",
)
_TAIL = 2.0 ** -np.arange(7, 12)
CUTS = np.concatenate([_TAIL[::-1], np.arange(1, 64) / 64, 1 - _TAIL])

_MAX_BATCH, _MAX_BYTES = 64, 2**28

#: NaN where nothing was drafted.
Points = Float[np.ndarray, "keys k views"]


class _Measured(struct.PyTreeNode):
    """A batch of drafts, with each one's point in the three orders of the tokens."""

    tokens: Int[Array, "batch k"]
    parents: Int[Array, "batch k"]
    drafted: Bool[Array, "batch k"]
    probability: Float[Array, "batch k"]
    points: Float[Array, "batch k orders"]


class _Totals(struct.PyTreeNode):
    """How often each token was drawn in the earlier batches, and how often q said it would be."""

    drawn: Float[Array, "k vocab"]
    expected: Float[Array, "k vocab"]


class _ProposalsOnly(Chance):
    """Gives the drafter the proposal stream under any rule, so that members share no draw."""

    def stream(self, state: State, purpose: Purpose, kernels: str) -> Stream:
        return super().stream(state, Purpose.PROPOSAL, kernels)


@dataclasses.dataclass(frozen=True)
class _Sample:
    where: str
    points: Points


def reports_q(harness: Harness) -> bool:
    """Returns whether the drafts have logits. Those without have no q that could be wrong."""
    return jax.eval_shape(_draft, harness.decoder, harness.first).logits is not None


def check_proposal(
    harness: Harness, keys: int, rng: np.random.Generator, *, later: bool = True
) -> Finding:
    """Tests the drafts under at least so many keys, which are shared out among the states.

    The states are those after each prompt and, with `later`, after one round of the harness's step.
    """
    decoder, held = harness.decoder.replace(chance=_ProposalsOnly()), _held(harness, rng, later)
    samples = []
    for where, state in held:
        measured = _sample(decoder, state, math.ceil(keys / len(held)), rng)
        if fault := _impossible(measured):
            return harness.finding("proposal", False, f"{where}, {fault}")
        samples.append(_Sample(where, _points(measured)))
    pooled = np.concatenate([each.points for each in samples])
    drafts = np.isfinite(pooled[:, :, 0]).sum(axis=0)
    if not drafts.any():
        return harness.finding("proposal", None, "nothing was drafted")

    samples.append(_Sample("over all the states", pooled))
    share = FALSE_ALARM / (2 * len(samples) * decoder.k * len(VIEWS) * CUTS.sum())
    fault = next((f"{s.where}, {text}" for s in samples for text in _misfits(s.points, share)), "")
    shift = detectable_error(int(drafts.max()), share)
    summary = (
        f"{drafts.sum():,} drafts at {np.count_nonzero(drafts)} of {decoder.k} positions against "
        f"their q, from {len(held)} states under {len(pooled):,} keys; false-alarm rate at most "
        f"{FALSE_ALARM:.0e}; a shift of {shift:.2g} of the first draft's mass is detected "
        f"{POWER:.0%} of the time"
    )
    figures = {"keys": len(pooled), "drafts": int(drafts.sum()), "detectable_shift": shift}
    return harness.finding(
        "proposal",
        not fault,
        fault or summary,
        figures=figures | {"false_alarm_rate": FALSE_ALARM},
    )


def _held(harness: Harness, rng: np.random.Generator, later: bool) -> list[tuple[str, State]]:
    """Returns each running row as a state of its own, with the words that tell where it is."""
    states = [harness.first]
    if later:
        rows = harness.rows(np.arange(len(harness.requests)), rng)
        states.append(jax.device_get(harness.step(harness.decoder, rows)[0]))
    return [
        (
            f"after a prompt of {len(request.tokens):,} tokens and {len(state.output()[row])} "
            f"more ({described(request.temperature, settings_of(request))})",
            take(state, slice(row, row + 1)),
        )
        for state in states
        for row, request in enumerate(harness.requests)
        if state.running[row]
    ]


def _sample(decoder: Decoder, state: State, keys: int, rng: np.random.Generator) -> _Measured:
    """Returns the drafts of a one-row state under at least so many keys, on the host."""
    shape = (decoder.k, decoder.target.card.vocab_size)
    row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) + 4 * math.prod(shape)
    batch = 2 ** int(math.log2(max(1, min(_MAX_BATCH, keys, _MAX_BYTES // row_bytes))))
    state, batches = jax.device_put(state), []
    totals = _Totals(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))
    for some in rng.integers(2**32, size=(math.ceil(keys / batch), batch, 2), dtype=np.uint32):
        offsets = rng.random((batch, decoder.k, 3), np.float32)
        measured, totals = _measure(decoder, state, some, offsets, totals)
        batches.append(jax.device_get(measured))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)


@per_device
def _draft(decoder: Decoder, state: State) -> Draft:
    return propose(decoder, state)[1]


@jax.jit
def _measure(
    decoder: Decoder,
    row: State,
    keys: UInt32[Array, "batch 2"],
    offsets: Float[Array, "batch k orders"],
    totals: _Totals,
) -> tuple[_Measured, _Totals]:
    """Proposes once for each key. `offsets` place each point within its token's stretch."""
    state = jax.tree.map(lambda leaf: jnp.repeat(leaf, len(keys), axis=0), row)
    draft = _draft(decoder, state.replace(key=keys))
    logits, tokens = draft.dense_logits, draft.tokens

    def own(values: Shaped[Array, "batch k vocab"]) -> Shaped[Array, "batch k 1"]:
        return jnp.take_along_axis(values, tokens[:, :, None], axis=2, mode="clip")

    q, is_known = jax.nn.softmax(logits), (tokens >= 0) & (tokens < logits.shape[2])
    # A point mass outside the vocabulary has no q, and is always rejected.
    drafted = draft.drafted & (is_known | jnp.isfinite(q[:, :, 0]))
    q = jnp.where(drafted[:, :, None], q, 0)

    ids = jax.lax.broadcasted_iota(jnp.int32, q.shape, 2)
    overdrawn = jnp.broadcast_to((totals.drawn + 1) / (totals.expected + 1), q.shape)
    points = []
    for index, order in enumerate([ids, logits, overdrawn]):  # tokens that tie share one stretch
        weight = jnp.where(order == own(order), offsets[:, :, [index]], order < own(order))
        points.append((weight * q).sum(axis=2))
    measured = _Measured(
        tokens=tokens,
        parents=draft.parent_nodes - 1,
        drafted=drafted,
        probability=own(q)[:, :, 0] * is_known,
        points=jnp.stack(points, axis=2),
    )
    drawn = totals.drawn.at[jnp.arange(decoder.k)[None, :], tokens].add(drafted, mode="drop")
    return measured, _Totals(drawn, totals.expected + q.sum(axis=0))


def _impossible(measured: _Measured) -> str | None:
    """Describes the first draft that its q could never have given, if there is one."""
    for row, position in np.argwhere(measured.drafted & ~(measured.probability > 0))[:1]:
        return (
            f"draft {position + 1} was token {measured.tokens[row, position]}, whose probability "
            f"under the q that it reports is {measured.probability[row, position]:g}"
        )
    return None


def _points(measured: _Measured) -> Points:
    """Returns each draft's point for each of the `VIEWS`."""
    points = np.where(measured.drafted[:, :, None], measured.points, np.nan)
    parent = np.take_along_axis(points[:, :, 0], np.maximum(measured.parents, 0), axis=1)
    onward = np.where(measured.parents >= 0, (points[:, :, 0] - parent) % 1, np.nan)
    return np.concatenate([points, onward[:, :, None]], axis=2)


def _misfits(points: Points, share: float) -> Iterator[str]:
    """Describes each position and view whose points are not uniform, at the cut furthest off."""
    for position, view in np.ndindex(points.shape[1:]):
        own = points[:, position, view]
        if not (n := len(own := np.sort(own[np.isfinite(own)]))):
            continue
        observed = np.searchsorted(own, CUTS) / n
        if (wrong := rejects(observed, CUTS, n, share)).any():
            cut = np.argmax(wrong * abs(observed - CUTS))
            yield (
                f"draft {position + 1} is not drawn from the q that it reports: with the tokens "
                f"{VIEWS[view]}, the first {CUTS[cut]:.2%} of q's mass got {observed[cut]:.2%} of "
                f"{n:,} draws"
            )
