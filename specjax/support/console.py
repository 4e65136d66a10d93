"""This module writes progress to standard error, and formats text for a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

import rich.console
import rich.progress
import rich.table
import rich.text

_LINES = 10  # in a log


def columns(rows: Sequence[Sequence[str]], *, labels: int = 0, remarks: bool = False) -> str:
    """Returns the rows as a plain-text table, in which no cell is styled, wrapped or cut.

    The first `labels` columns are aligned left, and so is the last if it holds `remarks`. The
    others are aligned right.
    """
    table = rich.table.Table(box=None, show_header=False, pad_edge=False)
    for index in range(count := len(rows[0])):
        is_text = index < labels or (remarks and index == count - 1)
        table.add_column(justify="left" if is_text else "right", no_wrap=True)
    for row in rows:
        table.add_row(*map(rich.text.Text, row))
    lines = rich.console.Console(width=sys.maxsize).render_lines(table, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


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
