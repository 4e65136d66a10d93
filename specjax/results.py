"""What `generate` returns."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax

from specjax.decoder import Decoder
from specjax.log import RoundInfo
from specjax.manifest import Manifest
from specjax.profiling import Profile
from specjax.state import State, Status
from specjax.trace import Trace, traces
from specjax_models import Card, Model


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """How one prompt's rounds went. Nothing after a stop is counted.

    Attributes:
        new_tokens: The tokens published.
        rounds: The target's passes, the prompt's aside.
        proposed: The drafts that were verified, those after a rejection included.
        accepted: The drafts that were published.
        acceptance_by_position: For each draft position, the share accepted of the rounds that
            reached it; None if none did.
        provisional_kv_bytes: What the rounds wrote to the target's cache.
        committed_kv_bytes: The part of that which was kept.
        seconds: The wall time of the batch that this prompt was in, prefill included.
        compile_seconds: The time spent compiling for that batch, which `seconds` leaves out.
        profile: With `profile=True`, that batch's seconds by stage.
    """

    new_tokens: int
    rounds: int
    proposed: int
    accepted: int
    acceptance_by_position: list[float | None]
    provisional_kv_bytes: int
    committed_kv_bytes: int
    seconds: float = dataclasses.field(compare=False)
    compile_seconds: float = dataclasses.field(compare=False)
    profile: Profile | None = dataclasses.field(compare=False)

    @property
    def acceptance(self) -> float | None:
        """Accepted over proposed; None if nothing was proposed."""
        return self.accepted / self.proposed if self.proposed else None

    @property
    def verified_positions(self) -> int:
        """The positions that the target scored: the drafts, and each round's frontier."""
        return self.proposed + self.rounds

    @property
    def tokens_per_position(self) -> float:
        """Published tokens over verified positions. Plain decoding has 1."""
        return self.new_tokens / self.verified_positions if self.rounds else 0.0

    @property
    def tokens_per_round(self) -> float:
        return self.new_tokens / self.rounds if self.rounds else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.new_tokens / self.seconds if self.seconds else 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """The continuation of one prompt.

    Attributes:
        text: The new text, without the EOS and other special tokens.
        tokens: The new tokens, with the EOS if one ended them.
        finish_reason: "stop" at an EOS; "length" at `max_new_tokens` or the end of the context.
        exact: Whether the rule claims to keep the target's distribution.
        trace: The acceptance log, round by round.
        manifest: That of the first round, from which the rest follow.
    """

    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    exact: bool
    stats: Stats
    trace: Trace = dataclasses.field(compare=False)
    manifest: Manifest = dataclasses.field(compare=False, repr=False)


def collect(
    decoder: Decoder,
    state: State,
    infos: RoundInfo | None,
    manifests: Sequence[Manifest],
    timing: Mapping[str, Any],
) -> list[Result]:
    """The results of a finished state, one for each manifest. `infos` stacks all its rounds."""
    status, rounds, tally, ks = jax.device_get(
        (state.status, state.generation, state.tally, state.settings.k)
    )
    card, slot_bytes = decoder.target.card, _slot_bytes(decoder.target)
    starts = [manifest.prompt_length for manifest in manifests]
    logs = [Trace(())] * len(starts) if infos is None else traces(infos, starts, card.tokenizer)
    results = []
    for row, (tokens, trace) in enumerate(zip(state.output(), logs, strict=False)):
        counts = zip(tally.accepted[row].tolist(), tally.tested[row].tolist(), strict=True)
        unfed = decoder.layout.retained if tokens else 0  # the last token's pass never runs
        stats = Stats(
            new_tokens=len(tokens),
            rounds=int(rounds[row]),
            proposed=int(tally.proposed[row]),
            accepted=int(tally.accepted[row].sum()),
            acceptance_by_position=[a / n if n else None for a, n in counts][: ks[row]],
            provisional_kv_bytes=slot_bytes * int(tally.proposed[row] + rounds[row] - unfed),
            committed_kv_bytes=slot_bytes * (len(tokens) - unfed),
            **timing,
        )
        results.append(
            Result(
                text=text_of(card, tokens),
                tokens=tokens,
                finish_reason="stop" if status[row] == Status.STOP else "length",
                exact=decoder.rule.exact,
                stats=stats,
                trace=trace,
                manifest=manifests[row],
            )
        )
    return results


def text_of(card: Card, tokens: list[int]) -> str:
    """An EOS is left out even where the tokenizer takes it for an ordinary token."""
    return card.tokenizer.decode([token for token in tokens if token not in card.eos_ids])


def _slot_bytes(model: Model) -> int:
    """By how much a row's cache grows with one more slot."""

    def size(capacity: int) -> int:
        cache = jax.eval_shape(functools.partial(model.empty_cache, 1, capacity))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))

    return size(2) - size(1)
