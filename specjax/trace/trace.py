"""This module defines `Trace`, the sequence of rounds that a result carries."""

import dataclasses
from collections.abc import Sequence
from typing import Any, overload

import rich.text

from specjax.trace import rendering
from specjax.trace.records import RoundRecord


@dataclasses.dataclass(frozen=True, repr=False)
class Trace(Sequence[RoundRecord]):
    """A `Trace` is a result's sequence of rounds.

    Print it in a terminal, or leave it last in a notebook's cell.
    """

    rounds: tuple[RoundRecord, ...]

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
