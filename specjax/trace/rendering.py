"""This module draws traces as terminal text and as HTML, in which a model's text stays text."""

import dataclasses
import html
from collections.abc import Iterator, Sequence

import rich.text

from specjax.support.console import visible
from specjax.trace.records import DraftRecord, RoundRecord, TerminalRecord


@dataclasses.dataclass(frozen=True)
class _Look:
    """A `_Look` is how one kind of token is marked, in plain text, in colour and in HTML.

    Every kind differs by more than its colour. The tints suit light and dark pages alike.
    """

    brackets: str
    style: str
    css: str


def _tint(rgb: str, line: str) -> str:
    return f"background:rgba({rgb},.22);border-bottom:2px {line} rgb({rgb})"


_LOOKS = {
    "accepted": _Look("{}", "green", _tint("0,158,115", "solid")),
    "rejected": _Look(
        "[-{}-]", "red", _tint("213,70,0", "hidden") + ";text-decoration:line-through"
    ),
    "discarded": _Look("[~{}~]", "dim", "opacity:.5;text-decoration:line-through"),
    "correction": _Look("[+{}+]", "bold blue", _tint("30,120,230", "dashed") + ";font-weight:bold"),
    "bonus": _Look("[*{}*]", "magenta", _tint("190,90,200", "dotted") + ";font-style:italic"),
}
_PART = "\N{HORIZONTAL ELLIPSIS}"  # a token that only begins a character
_TOKEN_CSS = "white-space:pre;display:inline-block;min-width:.5em;margin:1px;padding:0 1px 2px"


def as_text(trace: Sequence[RoundRecord]) -> rich.text.Text:
    """Returns the rounds as coloured text, with one line for each under a legend."""

    def marked(kind: str, text: str) -> tuple[str, str]:
        return _LOOKS[kind].brackets.format(text), _LOOKS[kind].style

    legend = rich.text.Text(" ").join(rich.text.Text(*marked(kind, kind)) for kind in _LOOKS)
    lines = [rich.text.Text.assemble("round  new  ", legend)]
    for number, round_ in enumerate(trace, start=1):
        tokens = (marked(kind, visible(r.text) or _PART) for kind, r in _on_one_line(round_))
        lines.append(rich.text.Text.assemble(f"{number:5}  {round_.committed:3}  ", *tokens))
    return rich.text.Text("\n").join(lines)


def as_table(trace: Sequence[RoundRecord]) -> str:
    """Returns the rounds as a table, with one line of numbers for each token."""
    line = "{:>5} {:>8} {:>7} {:>9} {:>9} {:>9} {:>9}  {:<24} {}".format
    lines = [line("round", "position", "token", "q", "p", "ratio", "uniform", "verdict", "text")]
    for number, round_ in enumerate(trace, start=1):
        for kind, record in _tokens(round_):
            numbers = (_numbers(record).get(name, "") for name in ("q", "p", "ratio", "uniform"))
            verdict, text = _verdict(kind, record), f"'{visible(record.text)}'"
            lines.append(line(number, record.position, record.token, *numbers, verdict, text))
    return "\n".join(lines)


def as_html(trace: Sequence[RoundRecord]) -> str:
    """Returns the rounds as an HTML grid, with one row for each under a legend."""

    def span(kind: str, text: str, title: str = "") -> str:
        return (
            f'<span class="specjax-{kind}" style="{_TOKEN_CSS};{_LOOKS[kind].css}" '
            f'title="{html.escape(title)}">{html.escape(text or _PART)}</span>'
        )

    def row(*cells: object) -> str:
        label = '<span style="opacity:.6;text-align:right">{}</span>'.format
        return f"{label(cells[0])}{label(cells[1])}<span>{cells[2]}</span>"

    rows = [row("round", "new", " ".join(span(kind, kind) for kind in _LOOKS))]
    for number, round_ in enumerate(trace, start=1):
        spans = (span(kind, visible(r.text), _tooltip(kind, r)) for kind, r in _on_one_line(round_))
        rows.append(row(number, round_.committed, "".join(spans)))
    # The classes keep MathJax away from dollar signs in the text.
    return (
        '<div class="specjax-trace tex2jax_ignore mathjax_ignore" style="font-family:monospace;'
        "display:grid;grid-template-columns:max-content max-content 1fr;gap:2px 1em;"
        f'align-items:baseline">{"".join(rows)}</div>'
    )


def _tokens(round_: RoundRecord) -> Iterator[tuple[str, DraftRecord | TerminalRecord]]:
    yield from ((draft.verdict, draft) for draft in round_.drafts)
    if round_.terminal:
        yield round_.terminal.kind, round_.terminal


def _on_one_line(round_: RoundRecord) -> Iterator[tuple[str, DraftRecord | TerminalRecord]]:
    """Returns a round's tokens without a tree's discarded branches, which would read badly."""
    is_chain = len({draft.parent for draft in round_.drafts}) == len(round_.drafts)
    return (token for token in _tokens(round_) if is_chain or token[0] != "discarded")


def _numbers(record: DraftRecord | TerminalRecord) -> dict[str, str]:
    values = {name: getattr(record, name, None) for name in ("q", "p", "ratio", "uniform")}
    return {name: f"{value:.3g}" for name, value in values.items() if value is not None}


def _verdict(kind: str, record: DraftRecord | TerminalRecord) -> str:
    source = getattr(record, "source", None)
    return f"{kind} from {source}" if source else kind


def _tooltip(kind: str, record: DraftRecord | TerminalRecord) -> str:
    numbers = ", ".join(f"{name} {value}" for name, value in _numbers(record).items())
    return f"{_verdict(kind, record)}: token {record.token} at {record.position}; {numbers}"
