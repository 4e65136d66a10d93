"""What a benchmark records. All of it is plain data, which JSON can hold."""

import dataclasses
from collections.abc import Iterator

from specjax.ledger.counts import Round

PLAIN = "plain"
AXES = ("batch_size", "temperature", "context")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """One method at one point of the sweep. Each point has the method "plain" too.

    Attributes:
        k: The drafts in a round, the name of a controller, or None for the method's default.
        context: The length that every prompt was given, or None if they kept their own.
        exact: Whether its rule claims to keep the target's distribution.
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
        return self.batch_size, self.temperature, self.context

    @property
    def is_plain(self) -> bool:
        return self.method == PLAIN

    @property
    def label(self) -> str:
        name = self.method if self.k is None or self.is_plain else f"{self.method}, k = {self.k}"
        return name if self.exact else f"{name} (inexact)"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample:
    """One timed answer. `setting` and `question` are indices into those of the benchmark.

    Attributes:
        batch: The number of the batch that it ran in, and `row` its place there.
        logprob: The mean over its tokens, under the target's raw logits.
        accepted: The drafts that each round published.
        is_cut: Whether the last round ended on an accepted draft.
        first_token_seconds: From the start of its batch, as are its `seconds`.
        share: Its part of the batch's seconds. The rows that run divide each moment equally.
        compile_seconds: Those of its whole batch, on row 0. The other times leave them out.
        manifest: The digest of its first round's.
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
        """The settings of one point each have a sample here, for the same prompt."""
        return self.repeat, self.batch, self.turn, self.row

    @property
    def rounds(self) -> Iterator[Round]:
        prefix = self.prompt_length
        for number, accepted in enumerate(self.accepted, 1):
            yield Round(accepted, self.is_cut and number == len(self.accepted), prefix)
            prefix += accepted + 1
