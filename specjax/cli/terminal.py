"""Writing text that came from a user or a model, so that a terminal shows it and never obeys it."""

import re
import sys

import rich.console

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters other than newline and tab."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def show(drawing: rich.console.RichCast) -> None:
    """Writes something that has made its own text safe, in colour if a terminal is reading."""
    console = rich.console.Console(highlight=False, soft_wrap=True)
    with console.capture() as captured:
        console.print(drawing)
    _send(captured.get())


def write(text: str) -> None:
    _send(printable(text))


def _send(text: str) -> None:
    """Writes to standard output at once, spelling out what its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()
