"""A progress bar for many results."""

from collections.abc import Generator, Iterable

import rich.console
import rich.progress

from specjax.generation.scheduler import Update


def counting(updates: Iterable[Update], total: int, *, show: bool) -> Generator[Update, None, None]:
    """Passes the updates on. The bar is on standard error, and never goes into a log."""
    console = rich.console.Console(stderr=True)
    if not (show and total > 1 and (console.is_terminal or console.is_jupyter)):
        yield from updates
        return
    columns = (
        "generating",
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    with rich.progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        for update in updates:
            bar.advance(task, update.result is not None)
            yield update
