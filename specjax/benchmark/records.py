"""This module defines what a benchmark records. All of it is plain data that JSON can hold."""

import dataclasses
from collections.abc import Iterator

from specjax.ledger.counts import CountedRound

PLAIN = "plain"
AXES = ("batch_size", "temperature", "context")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """A `Setting` is one method at one point of a benchmark's sweep.

    A point is a batch size, a temperature and a prompt length. Each point also has a setting whose
    method is "plain".

    Attributes:
        method: The method's name.
        k: The drafts in a round, the name of a controller, or None for the method's default.
        batch_size: The number of prompts that run together.
        temperature: The sampling temperature, where 0 is greedy.
        context: The length that every prompt was given, or None if they kept their own.
        exact: Whether the method's rule claims to keep the target's distribution.
        depth: The most drafts on one path.
    """

    method: str
    k: int | str | None
    batch_size: int
    temperature: float
    context: int | None
    exact: bool
    depth: int

    @property
    def point(self) -> tuple[int, float, int | None]:
        """Returns the batch size, the temperature and the prompt length."""
        return self.batch_size, self.temperature, self.context

    @property
    def is_plain(self) -> bool:
        """Returns whether this is plain decoding, which the methods are compared with."""
        return self.method == PLAIN

    @property
    def label(self) -> str:
        """Returns the name that tables and plots show, such as "lookup, k = 4"."""
        name = self.method if self.k is None or self.is_plain else f"{self.method}, k = {self.k}"
        return name if self.exact else f"{name} (inexact)"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample:
    """A `Sample` is one timed answer to one turn of a question.

    Attributes:
        setting: The index of its setting in `Benchmark.settings`.
        repeat: The repeat that it ran in, counted from 0 as are the next three.
        batch: The batch that it ran in.
        turn: The turn of the question that it answers.
        row: Its row in the batch.
        question: The index of its question in `Benchmark.questions`.
        prompt_length: The number of tokens in its prompt.
        tokens: The answer's token ids.
        text: The answer's text.
        logprob: The mean log-probability of its tokens, under the target's raw logits.
        proposed: The number of drafts in all its rounds.
        accepted: For each round, the number of drafts that joined the text.
        is_cut: Whether the last round ended on an accepted draft.
        first_token_seconds: The time from the start of its batch to the end of the first round.
        seconds: The time from the start of its batch to the end of this answer.
        share: Its part of the batch's seconds, where the running rows divide each moment equally.
        compile_seconds: The whole batch's compilation time, given on row 0 only. The other times
            leave it out.
        manifest: The digest of the `Manifest` of its first round.
        score: The scorer's result, or None.
    """

    setting: int
    repeat: int
    batch: int
    turn: int
    row: int
    question: int
    prompt_length: int
    tokens: list[int]
    text: str
    logprob: float
    proposed: int
    accepted: list[int]
    is_cut: bool
    first_token_seconds: float
    seconds: float
    share: float
    compile_seconds: float
    manifest: str
    score: float | None = None

    @property
    def place(self) -> tuple[int, int, int, int]:
        """Returns the repeat, batch, turn and row, which identify a prompt within one point.

        Every setting of that point has one sample with the same place.
        """
        return self.repeat, self.batch, self.turn, self.row

    @property
    def rounds(self) -> Iterator[CountedRound]:
        """Yields each of the answer's rounds."""
        prefix = self.prompt_length
        for number, accepted in enumerate(self.accepted, 1):
            yield CountedRound(accepted, self.is_cut and number == len(self.accepted), prefix)
            prefix += accepted + 1
