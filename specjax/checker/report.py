"""What the checker found."""

import dataclasses
import textwrap
from collections.abc import Mapping
from typing import Literal

from specjax.drawing import visible

TOLERANCE = 1e-12  # of the exact check in float64

Check = (
    Literal["exact", "statistical", "state", "greedy"]
    | Literal["causal", "block", "rollback", "tree", "path", "padding", "growth", "forward"]
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counterexample:
    """The chance that the output after `prompt` begins with `tokens`, under these settings."""

    tokens: tuple[int, ...]
    expected: float
    observed: float
    prompt: tuple[int, ...]
    temperature: float
    k: int
    max_new_tokens: int

    def __str__(self) -> str:
        digits = 6 if abs(self.expected - self.observed) > 1e-5 else 15
        prompt = list(self.prompt) if len(self.prompt) < 16 else f"of {len(self.prompt)} tokens"
        return (
            f"smallest wrong sequence {list(self.tokens)}: expected probability "
            f"{self.expected:.{digits}g}, observed {self.observed:.{digits}g} (prompt {prompt}, "
            f"temperature {self.temperature:g}, k {self.k}, budget {self.max_new_tokens})"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One check, of one model under one layout.

    Attributes:
        model: Such as "4-token toy", or the real target's name.
        layout: Empty in the checks of a model alone.
        figures: The numbers in `summary`, by name.
    """

    check: Check
    model: str
    layout: str
    status: Literal["passed", "failed", "skipped"]
    summary: str
    figures: Mapping[str, float] = dataclasses.field(default_factory=dict)
    counterexample: Counterexample | None = None

    def __str__(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        margins = [f"  {self.check:<12} {status:<8} ", " " * 24]
        paragraphs = [self.summary, str(self.counterexample or "")]
        return "\n".join(
            line
            for text, first in zip(paragraphs, margins, strict=True)
            for line in textwrap.wrap(
                visible(text), 100, initial_indent=first, subsequent_indent=margins[1]
            )
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """True if no check failed, so that `assert sj.check(...)` means what it says."""

    subject: str
    findings: tuple[Finding, ...]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "failed"]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<Report: {self._verdict()}>"

    def __str__(self) -> str:
        lines, heading = [f"Checked {visible(self.subject)}"], None
        for finding in self.findings:
            place = ", ".join(filter(None, [visible(finding.model), finding.layout]))
            if heading != (heading := f"\n{place}"):
                lines.append(heading)
            lines.append(str(finding))
        return "\n".join([*lines, "", self._verdict()])

    def _verdict(self) -> str:
        if self.failures:
            return f"FAILED: {', '.join(dict.fromkeys(f.check for f in self.failures))}"
        exact = [f for f in self.findings if f.check == "exact"]
        if exact and all(f.status == "skipped" for f in exact):
            gap = min(f.figures.get("detectable_error", 1) for f in self.findings)
            return (
                f"PASSED, on statistical evidence alone: an error under {gap:.2g} could be missed"
            )
        if any(f.figures.get("tolerance", 0) > TOLERANCE for f in exact):
            return "PASSED, to float32 rounding"
        return "PASSED"
