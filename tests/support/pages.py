"""This module reads the repository's Markdown pages and runs their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """Returns the language and the text of each fenced block."""
    return re.findall(r"```(\w+)\n(.*?)```", read(page), re.S)


def python_in(page):
    """Returns the page's `python` blocks as one program. Blocks marked `py` are only sketches."""
    return "\n".join(text for kind, text in blocks(page) if kind == "python")
