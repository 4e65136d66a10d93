"""What the checker found."""

import dataclasses
import textwrap
from collections.abc import Mapping
from typing import Literal

from specjax.sampling.settings import OPTIONAL, Request
from specjax.support.console import visible

TOLERANCE = 1e-12  # of the exact check in float64

Check = (
    Literal["exact", "statistical", "proposal", "state", "greedy"]
    | Literal["causal", "block", "rollback", "tree", "path", "padding", "growth", "forward"]
)
Status = Literal["passed", "failed", "skipped", "crashed"]


def settings_of(request: Request) -> dict[str, float]:
    """Returns the optional settings that a request gives a number for, such as top_p."""
    values = {name: getattr(request, name) for name in OPTIONAL}
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def described(temperature: float, settings: Mapping[str, float]) -> str:
    """Returns words such as "temperature 1, top_p 0.9"."""
    return ", ".join(f"{k} {v:g}" for k, v in {"temperature": temperature, **settings}.items())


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
    settings: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        digits = 6 if abs(self.expected - self.observed) > 1e-5 else 15
        prompt = list(self.prompt) if len(self.prompt) < 16 else f"of {len(self.prompt)} tokens"
        return (
            f"smallest wrong sequence {list(self.tokens)}: expected probability "
            f"{self.expected:.{digits}g}, observed {self.observed:.{digits}g} (prompt {prompt}, "
            f"{described(self.temperature, self.settings)}, k {self.k}, "
            f"budget {self.max_new_tokens})"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One check, of one model under one layout.

    Attributes:
        model: Such as "4-token toy", or the real target's name.
        layout: Empty in the checks of a model alone.
        status: "skipped" if the check does not apply or could not see everything, and "crashed"
            if the code raised an exception in a trial that nothing else makes up for.
        figures: The numbers in `summary`, by name.
    """

    check: Check
    model: str
    layout: str
    status: Status
    summary: str
    figures: Mapping[str, float] = dataclasses.field(default_factory=dict)
    counterexample: Counterexample | None = None

    def __str__(self) -> str:
        status = self.status.upper() if self.status in ("failed", "crashed") else self.status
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
    """True if no check failed or crashed, so that `assert sj.check(...)` means what it says."""

    subject: str
    findings: tuple[Finding, ...]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "failed"]

    @property
    def passed(self) -> bool:
        return all(finding.status in ("passed", "skipped") for finding in self.findings)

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
        if crashed := [f for f in self.findings if f.status == "crashed"]:
            return f"INCOMPLETE: the code crashed on {_models(crashed)}"
        exact = [f for f in self.findings if f.check == "exact"]
        skipped, caveats = [f for f in self.findings if f.status == "skipped"], []
        if exact and all(f.status == "skipped" for f in exact):
            gap = min(f.figures.get("detectable_error", 1) for f in self.findings)
            caveats += [f"on statistical evidence alone: an error under {gap:.2g} could be missed"]
            skipped = [f for f in skipped if f.check != "exact"]
        if any(f.figures.get("tolerance", 0) > TOLERANCE for f in exact):
            caveats += ["to float32 rounding"]
        for check in dict.fromkeys(f.check for f in skipped):
            models = _models([f for f in skipped if f.check == check])
            caveats += [f"without a whole {check} check on {models}"]
        return ", ".join(["PASSED", *caveats])


def _models(findings: list[Finding]) -> str:
    return " and ".join(dict.fromkeys(f"the {visible(finding.model)}" for finding in findings))
