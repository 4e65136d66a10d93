"""What `generate` returns."""

import dataclasses
from typing import Literal

import jax

from specjax.decoder import Decoder
from specjax.state import State, Status
from specjax_models import Card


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
        seconds: The wall time of the batch that this prompt was in, prefill included.
        compile_seconds: The time spent compiling for that batch, which `seconds` leaves out.
    """

    new_tokens: int
    rounds: int
    proposed: int
    accepted: int
    acceptance_by_position: list[float | None]
    seconds: float = dataclasses.field(compare=False)
    compile_seconds: float = dataclasses.field(compare=False)

    @property
    def acceptance(self) -> float | None:
        """Accepted over proposed; None if nothing was proposed."""
        return self.accepted / self.proposed if self.proposed else None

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
    """

    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length"]
    exact: bool
    stats: Stats


def collect(decoder: Decoder, state: State, seconds: float, compile_seconds: float) -> list[Result]:
    """The results of a state whose rows have all finished."""
    status, rounds, tally, ks = jax.device_get(
        (state.status, state.generation, state.tally, state.settings.k)
    )
    results = []
    for row, tokens in enumerate(state.output()):
        counts = zip(tally.accepted[row].tolist(), tally.tested[row].tolist(), strict=True)
        stats = Stats(
            new_tokens=len(tokens),
            rounds=int(rounds[row]),
            proposed=int(tally.proposed[row]),
            accepted=int(tally.accepted[row].sum()),
            acceptance_by_position=[a / n if n else None for a, n in counts][: ks[row]],
            seconds=seconds,
            compile_seconds=compile_seconds,
        )
        results.append(
            Result(
                text=text_of(decoder.target.card, tokens),
                tokens=tokens,
                finish_reason="stop" if status[row] == Status.STOP else "length",
                exact=decoder.rule.exact,
                stats=stats,
            )
        )
    return results


def text_of(card: Card, tokens: list[int]) -> str:
    """An EOS is left out even where the tokenizer takes it for an ordinary token."""
    return card.tokenizer.decode([token for token in tokens if token not in card.eos_ids])
