"""Reads `--prompts FILE`: JSON Lines, or text with one prompt per line."""

import codecs
import json
import re
import warnings
from pathlib import Path

from specjax.prompts import Prompt, is_conversation

MAX_BYTES = 256 * 2**20


def read_prompts(path: Path) -> list[Prompt]:
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".txt"):
        raise ValueError(f"{path}: a prompt file must be .jsonl or .txt")
    prompts = []
    # Not str.splitlines, which also cuts at U+2028 and others that a prompt may hold.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _text(path)), start=1):
        line = line.removeprefix("\ufeff")  # on any line, since files get joined
        try:
            if line.strip():
                prompts.append(line if suffix == ".txt" else _record(line))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _text(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 2**20} MiB")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        problem = f"{path}, line {line} is not {error.encoding.upper()}"
        text = raw.decode("cp1252", "replace")
        # Valid UTF-8 elsewhere means damage, and runs of high bytes mean another script.
        if (
            is_utf16
            or "\ufffd" in text
            or re.search(rb"[\x80-\xff]{3}|[\xc2-\xdf][\x80-\xbf]", raw)
        ):
            raise ValueError(f"{problem}; save the file as UTF-8") from error
        warnings.warn(f"{problem}; reading the file as Windows-1252", stacklevel=1)
    if "\0" in text:
        raise ValueError(f"{path} is not text in a known encoding; save it as UTF-8")
    return text


def _record(line: str) -> Prompt:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON at column {error.colno}: {error.msg}") from error
    match record:
        case {"prompt": _, "messages": _}:
            raise ValueError('a record has both "prompt" and "messages"; keep one')
        case str(prompt) | {"prompt": str(prompt)} | {"turns": [str(prompt), *_]}:
            return prompt
        case {"messages": messages} if is_conversation(messages):
            return messages
    raise ValueError('a record needs a "prompt" string, chat "messages" or a list of "turns"')
