"""Progress on standard error: a bar in a terminal or a notebook, and a few lines in a log."""

import contextlib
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
    """Spells out whatever does not print: newlines, escapes, and marks that reorder text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str, *, show: bool) -> None:
    if show:
        rich.console.Console(stderr=True).print(text, markup=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def bar(label: str, total: int, *, show: bool) -> Iterator[Callable[[int, str], None]]:
    """Gives a function of how much is done, and of a remark."""
    console = rich.console.Console(stderr=True)
    if not (show and (console.is_terminal or console.is_jupyter)):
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
    with rich.progress.Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task("", total=total)
        yield lambda done, remark: progress.update(task, completed=done, description=remark)
