"""This module reads a text file that has one prompt on each line."""

from collections.abc import Iterator
from itertools import islice

from specjax.inputs.files import csv_table, json_file
from specjax.inputs.files.records import entry_of
from specjax.inputs.files.text import LineError, lines


def read(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its number."""
    filled = ((number, line) for number, line in enumerate(lines(text), 1) if line.strip())
    for index, (number, line) in enumerate(filled):
        # Notepad appends .txt to a name, and Excel saves tab-separated tables as .txt.
        if index == 0 and _is_json(text, line.lstrip()[0]):
            raise LineError(number, "this is JSON, not a prompt; rename the file to .jsonl")
        if index == 0 and csv_table.looks_like_header(line, "prompt"):
            raise LineError(number, "this is a header; rename the file to .csv, or remove the line")
        yield number, line.removesuffix("\n")


def _is_json(text: str, opening: str) -> bool:
    """Returns whether a text whose first character is `opening` is a JSON prompt file.

    A prompt may well start with a list, so an array counts only if it is the whole file.
    """
    records = islice(json_file.read(text), 1 if opening == "{" else None)
    try:
        return opening in "{[" and any([entry_of(record) for _, record in records])
    except ValueError:
        return False
