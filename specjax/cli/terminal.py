"""This module prints users' and models' text so that a terminal shows it and never obeys it."""

import re

import rich.console

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Returns the text with control characters other than newline and tab spelled out."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: str) -> str:
    """Returns the text as one printable line."""
    return printable(" ".join(text.splitlines()))


def show(drawing: rich.console.RichCast) -> None:
    """Prints a rich object that has made its own text safe, in colour on a terminal."""
    console = rich.console.Console(highlight=False, soft_wrap=True)
    with console.capture() as captured:
        console.print(drawing)
    print(captured.get(), end="", flush=True)


def write(text: str) -> None:
    """Prints text to standard output at once, with its control characters spelled out."""
    print(printable(text), end="", flush=True)
