"""This module reads JSON Lines or one JSON array, whichever the content turns out to be."""

import json
import re
from collections.abc import Iterator
from typing import Any

from specjax.inputs.files.text import LineError, unique

_NOT_SPACE = re.compile(r"\S")


def read(text: str) -> Iterator[tuple[int, Any]]:
    """Yields each record with the line on which it starts."""
    cursor = _Cursor(text)
    if cursor.take("["):
        yield from _elements(cursor)
        return
    while cursor.peek():
        yield cursor.record()
        last = cursor.line
        if cursor.peek() and cursor.line == last:
            raise LineError(last, "invalid JSON: text follows the record; put one on each line")


def _elements(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    """Yields each element of an array whose "[" has been read, with its line."""
    while not cursor.take("]"):
        yield cursor.record()
        last = cursor.line
        comma, closes = cursor.take(","), cursor.peek() == "]"
        if comma and closes:
            raise LineError(last, "invalid JSON: a comma follows the last element")
        if not comma and not closes:
            raise LineError(last, 'invalid JSON: expecting "," or "]" after the element')
    if cursor.peek():
        raise LineError(cursor.line, "text follows the array; use one array, or a record per line")


class _Cursor:
    """A `_Cursor` parses one record at a time, since `json` does not say where a value was."""

    def __init__(self, text: str) -> None:
        self.text, self.at, self.line = text, 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=unique)

    def peek(self) -> str:
        """Moves to the next character that is not white space, and returns it, or "" at the end."""
        match = _NOT_SPACE.search(self.text, self.at)
        if match is None:
            return ""
        self._move(match.start())
        return match[0]

    def take(self, character: str) -> bool:
        """Moves past `character` if it comes next after white space, and returns whether it did."""
        if found := self.peek() == character:
            self.at += 1
        return found

    def record(self) -> tuple[int, Any]:
        """Parses the next JSON value, and returns the line on which it starts and the value."""
        self.peek()
        line = self.line
        try:
            record, end = self.decoder.raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, " * (error.lineno != line) + f"column {error.colno}"
            cause = error.msg.removesuffix(" at")
            raise LineError(line, f"invalid JSON at {place}: {cause}") from error
        except RecursionError as error:
            raise LineError(line, "the record is nested too deeply") from error
        except ValueError as error:
            raise LineError(line, str(error)) from error
        self._move(end)
        return line, record

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to
