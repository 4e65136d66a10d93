"""This module defines `Trace`, the sequence of rounds that a result carries."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, overload

import rich.text

from specjax.trace import rendering
from specjax.trace.records import RoundRecord, RowLog, read_rounds
from specjax_models import Tokenizer


@dataclasses.dataclass(frozen=True, repr=False)
class Trace(Sequence[RoundRecord]):
    """A `Trace` is a result's sequence of rounds.

    Print it in a terminal, or leave it last in a notebook's cell.
    """

    rounds: tuple[RoundRecord, ...]

    @classmethod
    def from_logs(cls, logs: Sequence[RowLog], tokenizer: Tokenizer, position: int) -> Self:
        """Returns the trace of one sample's logs. Its records are made when they are first read."""
        trace = object.__new__(cls)
        vars(trace)["_unread"] = logs, tokenizer, position
        return trace

    def __getattr__(self, name: str) -> tuple[RoundRecord, ...]:
        # Python comes here only for a missing attribute, as `rounds` is until it is first read.
        if name != "rounds":
            raise AttributeError(f"'Trace' object has no attribute {name!r}")
        vars(self)["rounds"] = tuple(read_rounds(*vars(self)["_unread"]))
        return self.rounds

    def __getstate__(self) -> dict[str, Any]:
        return {"rounds": self.rounds}  # so that a pickle holds no tokenizer

    @overload
    def __getitem__(self, index: int) -> RoundRecord: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[RoundRecord, ...]: ...
    def __getitem__(self, index: int | slice) -> RoundRecord | tuple[RoundRecord, ...]:
        return self.rounds[index]

    def __len__(self) -> int:
        return len(self.rounds)

    def __repr__(self) -> str:
        return f"<Trace of {len(self)} rounds>"

    def __str__(self) -> str:
        return rendering.as_text(self).plain

    def __rich__(self) -> rich.text.Text:
        return rendering.as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return self.html()

    def table(self) -> str:
        """Returns the whole log as text, with one line for each draft, correction and bonus."""
        return rendering.as_table(self)

    def html(self) -> str:
        """Returns the trace as an HTML fragment without scripts, with numbers in tooltips."""
        return rendering.as_html(self)
