"""Progress on standard error: a bar in a terminal or a notebook, and a few lines in a log."""

import contextlib
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_LINES = 10  # in a log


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
