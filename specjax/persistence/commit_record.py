"""This module builds a transaction's record, which can be audited without reading the cache."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from specjax.core import State
from specjax.decoder.decoder import Decoder
from specjax.log import RoundInfo, Terminal
from specjax.persistence.manifest import Manifest
from specjax.rules import Decision
from specjax_models import Block, to_host
from specjax_models.contract.digests import tree_digest


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeculativeCommit:
    """A `SpeculativeCommit` records what one round did to one request.

    Attributes:
        expected_generation: The rounds that the request had published before this one.
        terminal_kind: "stop" if an accepted draft ended the text, so that nothing followed it.
        committed_kv_token_ids: The tokens that the target's cache gained.
        discarded_kv_token_ids: Those that were verified, and whose slots were given up.
        rng_before: The proposal, acceptance and terminal counters, as is `rng_after`.
        manifest_digest: The digest of the manifest that the round began from.
    """

    request_id: str
    round_id: str
    expected_generation: int
    layout: str
    accepted_draft_count: int
    terminal_kind: Literal["correction", "bonus", "stop"]
    emitted_token_ids: tuple[int, ...]
    committed_kv_token_ids: tuple[int, ...]
    discarded_kv_token_ids: tuple[int, ...]
    rng_before: tuple[int, ...]
    rng_after: tuple[int, ...]
    processor_before_hash: str
    processor_after_hash: str
    manifest_digest: str


def commits_of(
    decoder: Decoder,
    ends: tuple[State, State],
    round_: tuple[Block, Decision, RoundInfo],
    *,
    request_ids: Sequence[str],
    round_id: str,
) -> list[SpeculativeCommit]:
    """Returns a record for each row that ran a round, from the states before and after it.

    It raises a `ManifestMismatch` if the later state does not follow from the earlier one.
    """
    (start, successor), (block, decision, info) = ends, round_
    successor.raise_on_fault()
    before, after = Manifest.of(decoder, start), Manifest.of(decoder, successor)
    fed, live, path, generation, outcome = to_host(
        (block.tokens, block.live, decision.nodes, start.generation, info)
    )
    hashes = [_processor_hashes(state) for state in ends]
    commits = []
    for row in np.flatnonzero(to_host(start.running)).tolist():
        old, new, count = before[row], after[row], int(outcome.count[row])
        emitted = tuple(outcome.tokens[row, :count].tolist())
        retained = decoder.layout.retained if new.remaining else 0
        dataclasses.replace(
            new, prefix=old.prefix + emitted, cache_length=len(old.prefix) + count - 1 + retained
        ).require(new)

        dropped = live[row] & ~np.isin(np.arange(live.shape[1]), path[row, :count])
        kind: Any = Terminal(outcome.log.terminal[row]).name.lower()
        commits.append(
            SpeculativeCommit(
                request_id=request_ids[row],
                round_id=round_id,
                expected_generation=int(generation[row]),
                layout=old.layout,
                accepted_draft_count=int(outcome.accepted[row]),
                terminal_kind=kind,
                emitted_token_ids=emitted,
                committed_kv_token_ids=new.prefix[old.cache_length : new.cache_length],
                discarded_kv_token_ids=tuple(fed[row, dropped].tolist()),
                rng_before=old.rng_counters,
                rng_after=new.rng_counters,
                processor_before_hash=hashes[0][row],
                processor_after_hash=hashes[1][row],
                manifest_digest=old.digest,
            )
        )
    return commits


def _processor_hashes(state: State) -> list[str]:
    leaves = to_host(jax.tree.leaves((state.processors, state.draft_processors)))
    return [tree_digest([leaf[row] for leaf in leaves]) for row in range(len(state.length))]
