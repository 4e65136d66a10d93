"""This module reads one sample's acceptance log, round by round, into plain Python values."""

import codecs
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from specjax.log import RoundInfo, Source, Terminal, Verdict
from specjax_models import Tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class DraftRecord:
    """A `DraftRecord` describes one verified draft.

    Attributes:
        text: What the token spells. A character split between tokens goes to the last of them.
        position: Its absolute position, counting the prompt.
        q: Its probability under the distribution that proposed it; `p` under the target's.
        ratio: What the rule compared `uniform` with. Without a uniform, it is min(1, p/q).
        uniform: The acceptance draw with its index, or None if it had no test of its own.
        verdict: A draft after a rejected one is "discarded", as is a younger sibling of one that
            is accepted.
        parent: The index among the round's drafts of the one it follows; None for the frontier.
    """

    token: int
    text: str
    position: int
    q: float
    p: float
    ratio: float
    uniform: float | None
    verdict: Literal["accepted", "rejected", "discarded"]
    parent: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TerminalRecord:
    """A `TerminalRecord` describes the correction or bonus token that ended a round.

    In plain decoding every token is a bonus.

    Attributes:
        source: What it was drawn from at its position: the "residual" max(p - q, 0), or the
            "target" p itself. None if the rule does not say.
    """

    token: int
    text: str
    position: int
    p: float
    kind: Literal["correction", "bonus"]
    source: Literal["residual", "target"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundRecord:
    """A `RoundRecord` describes one round.

    Attributes:
        drafts: The verified drafts, in order.
        terminal: The token that the target added, or None if an accepted draft ended the text.
        committed: The number of tokens that the round published.
    """

    drafts: tuple[DraftRecord, ...]
    terminal: TerminalRecord | None
    committed: int


#: One sample's rounds: a structured array of [rounds], with fields of `RoundInfo` and of `Log`.
RowLog = np.ndarray

_PER_ROUND = ("published", "count", "terminal", "source", "terminal_p")
_PER_DRAFT = ("verdict", "tokens", "depth", "q", "p", "ratio", "uniform", "parents")


def logs_by_row(infos: RoundInfo) -> list[RowLog]:
    """Returns the rounds that each row ran, from NumPy logs of [rounds, batch, ...].

    The work is done for all rows at once, and each result is a view of one shared array.
    """
    fields = vars(infos.log) | {"published": infos.tokens, "count": infos.count}
    fields |= {"logprobs": infos.logprobs, "sampling_logprobs": infos.sampling_logprobs}
    dtype = [(name, array.dtype, array.shape[2:]) for name, array in fields.items()]
    table = np.empty(infos.count.shape, dtype)
    for name, array in fields.items():
        table[name] = array
    ran = np.count_nonzero(infos.count, axis=0).tolist()
    return [table[:rounds, row] for row, rounds in enumerate(ran)]


def read_rounds(
    logs: Sequence[RowLog], tokenizer: Tokenizer, position: int
) -> Iterator[RoundRecord]:
    """Yields a record for each round of one sample, whose first new token is at `position`."""
    speller = _Speller(tokenizer)
    for log in logs:
        columns = (log[name].tolist() for name in (*_PER_ROUND, *_PER_DRAFT))
        for tokens, count, kind, source, p, *drafts in zip(*columns, strict=True):
            texts = [speller.publish(token) for token in tokens[:count]]
            terminal = None
            if kind != Terminal.STOP:
                terminal = TerminalRecord(
                    token=tokens[count - 1],
                    text=texts[-1],
                    position=position + count - 1,
                    p=p,
                    kind=_word(Terminal(kind)),
                    source=None if source == Source.UNSTATED else _word(Source(source)),
                )
            records = tuple(_drafts(drafts, position, texts, speller))
            yield RoundRecord(drafts=records, terminal=terminal, committed=count)
            position += count


def _drafts(
    columns: Sequence[list[Any]], start: int, published: Sequence[str], speller: "_Speller"
) -> Iterator[DraftRecord]:
    """Yields a record for each draft of one round that was verified."""
    places: dict[int, int] = {}
    for index, draft in enumerate(zip(*columns, strict=True)):
        verdict, token, depth, q, p, ratio, uniform, parent = draft
        if verdict != Verdict.ABSENT:
            places[index] = len(places)
            yield DraftRecord(
                token=token,
                text=published[depth - 1] if verdict == Verdict.ACCEPTED else speller.alone(token),
                position=start + depth - 1,
                q=q,
                p=p,
                ratio=ratio,
                uniform=uniform if uniform >= 0 else None,
                verdict=_word(Verdict(verdict)),
                parent=places.get(parent),
            )


def _word(member: Verdict | Terminal | Source) -> Any:
    return member.name.lower()


class _Speller:
    """A `_Speller` gives tokens' text, with escapes for bytes that form no character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = tokenizer.token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def publish(self, token: int) -> str:
        """Returns the text that the next published token completes."""
        return self._decoder.decode(self._bytes(token))

    def alone(self, token: int) -> str:
        """Returns the text of a token on its own, as for a rejected draft."""
        return self._bytes(token).decode("utf-8", "backslashreplace")
