"""This module writes progress to standard error, and formats text for a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

import rich.console
import rich.progress

_LINES = 10  # in a log


def columns(rows: Sequence[Sequence[str]], *, labels: int = 0) -> str:
    """A table, whose first few columns are flush left and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<" * labels + ">" * len(widths)
    return "\n".join("  ".join(map("{:{}{}}".format, row, aligns, widths)) for row in rows)


def visible(text: str) -> str:
    """Returns the text with what does not print spelled out: newlines, escapes, bidi marks."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str, *, show: bool) -> None:
    """Prints a line to standard error as plain text, if `show`."""
    if show:
        rich.console.Console(stderr=True).print(text, markup=False, highlight=False, soft_wrap=True)


def is_interactive() -> bool:
    """Returns whether standard error goes to a terminal or a notebook, and not to a log."""
    console = rich.console.Console(stderr=True)
    return console.is_terminal or console.is_jupyter


@contextlib.contextmanager
def bar(label: str, total: int, *, show: bool) -> Iterator[Callable[[int, str], None]]:
    """Shows a progress bar, and yields a function that takes the count done and a remark.

    In a log it prints about ten lines instead.
    """
    if not (show and is_interactive()):
        shown = {0}

        def line(done: int, remark: str) -> None:
            if (part := done * _LINES // total) not in shown:
                shown.add(part)
                say(f"{label} {done:,} of {total:,} {remark}".strip(), show=show)

        yield line
        return
    columns = (
        label,
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
    )
    console, is_shared = rich.console.Console(stderr=True), sys.stdout.isatty()
    with rich.progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=is_shared
    ) as progress:
        task = progress.add_task("", total=total)
        yield lambda done, remark: progress.update(task, completed=done, description=remark)
