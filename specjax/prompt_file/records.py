"""JSON Lines or one JSON array, told apart by content since the extensions get mixed up."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from specjax.prompt_file.source import Entry, LineError, fold
from specjax.prompts import Prompt, is_conversation

_RECORD_KEYS = ("prompt", "messages", "turns")
_MESSAGE_KEYS = ("role", "content", "tool_calls")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_NOT_SPACE = re.compile(r"\S")


def read(text: str, convert: Callable[[Any], Prompt] | None = None) -> Iterator[tuple[int, Entry]]:
    cursor = _Cursor(text, convert or _prompt)
    if cursor.take("["):
        yield from _elements(cursor)
        return
    while cursor.peek():
        yield cursor.prompt()
        last = cursor.line
        if cursor.peek() and cursor.line == last:
            raise LineError(last, "invalid JSON: text follows the record; put one on each line")


def _elements(cursor: "_Cursor") -> Iterator[tuple[int, Entry]]:
    while not cursor.take("]"):
        yield cursor.prompt()
        last = cursor.line
        comma, closes = cursor.take(","), cursor.peek() == "]"
        if comma and closes:
            raise LineError(last, "invalid JSON: a comma follows the last element")
        if not comma and not closes:
            raise LineError(last, 'invalid JSON: expecting "," or "]" after the element')
    if cursor.peek():
        raise LineError(cursor.line, "text follows the array; use one array, or a record per line")


class _Cursor:
    """Hands `json` one record at a time, because it does not tell where a value was."""

    def __init__(self, text: str, convert: Callable[[Any], Prompt]) -> None:
        self.text, self.convert, self.at, self.line = text, convert, 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_unique)

    def peek(self) -> str:
        """Moves to the next character that is not white space. Empty at the end."""
        match = _NOT_SPACE.search(self.text, self.at)
        if match is None:
            return ""
        self._move(match.start())
        return match[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.at += 1
        return found

    def prompt(self) -> tuple[int, Entry]:
        self.peek()
        line = self.line
        try:
            record, end = self.decoder.raw_decode(self.text, self.at)
            prompt = self.convert(record)
            json.dumps(prompt, ensure_ascii=False).encode()  # no tokenizer takes a lone surrogate
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, " * (error.lineno != line) + f"column {error.colno}"
            cause = error.msg.removesuffix(" at")
            raise LineError(line, f"invalid JSON at {place}: {cause}") from error
        except RecursionError as error:
            raise LineError(line, "the record is nested too deeply") from error
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):x}"
            raise LineError(line, f"{half} is half a character (a lone surrogate)") from error
        except ValueError as error:
            raise LineError(line, str(error)) from error
        self._move(end)
        return line, Entry(prompt, list(record.items()) if isinstance(record, dict) else ())

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to


def _prompt(record: Any) -> Prompt:
    if isinstance(record, dict):
        record = _respelled(record, _RECORD_KEYS)
        # A table exported as JSON has null in the columns that a row does not use.
        record = {key: record[key] for key in _RECORD_KEYS if record.get(key) is not None}
        if len(record) > 1:
            raise ValueError('a record has both "{}" and "{}"; keep one'.format(*record))
    match record:
        case str(prompt) | {"prompt": str(prompt)} | {"turns": [str(prompt), *_]}:
            if not prompt.strip():
                raise ValueError("the prompt is empty")
            return prompt
        case {"messages": list(messages)}:
            return conversation(messages)
    raise ValueError('a record needs a "prompt" string, chat "messages" or a list of "turns"')


def conversation(messages: list[Any]) -> Prompt:
    messages = [_respelled(m, _MESSAGE_KEYS) if isinstance(m, dict) else m for m in messages]
    if not is_conversation(messages):
        raise ValueError('"messages" must list objects, each with a "role" and "content"')
    if not any(m.get("content") or m.get("tool_calls") for m in messages):
        raise ValueError("the prompt is empty")
    # A template would write "User" as it stands, or drop the message.
    return [m | {"role": fold(m["role"])} if fold(m["role"]) in _ROLES else m for m in messages]


def _respelled(record: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Only `keys` change: the others may be a template's, and it spells them exactly."""
    return _unique((fold(k) if fold(k) in keys else k, value) for k, value in record.items())


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    record = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {json.dumps(key[:60])} appears twice; keep one")
        record[key] = value
    return record
