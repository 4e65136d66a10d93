"""This module shows how much of a checkpoint has been read."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

import rich.console
import rich.progress


@contextlib.contextmanager
def progress_bar(name: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that reports bytes read, out of `total`, on standard error.

    A terminal or a notebook shows a bar. A log file gets one line, when reading begins.
    """
    console = rich.console.Console(stderr=True)
    label = f"loading {name!r}"
    if not (show and (console.is_terminal or console.is_jupyter)):
        announce = functools.cache(
            lambda: print(f"{label} ({total / 1e6:,.0f} MB)", file=sys.stderr)
        )
        yield lambda _: announce() if show else None
        return
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
    )
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        yield functools.partial(bar.advance, bar.add_task(label, total=total))
