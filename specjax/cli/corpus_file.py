"""Reads `--corpus FILE`: plain text, or JSON records that each hold a text or a chat."""

from pathlib import Path
from typing import Any

from specjax.prompt_file import READERS, naming, records, table
from specjax.prompt_file.source import fold, read_text
from specjax.prompts import Prompt


def read_corpus(path: Path) -> list[Prompt]:
    reader = READERS.get(path.suffix.strip().lower())
    if reader is table.read:
        raise ValueError(f'{path}: a corpus cannot be a table; save it as JSON Lines with a "text"')
    with naming(path):
        text = read_text(path, fenced=reader is not records.read)
        entries = records.read(text, _text) if reader is records.read else None
        found = [text] if entries is None else [entry.prompt for _, entry in entries]
    if not (found := [each for each in found if not isinstance(each, str) or each.strip()]):
        raise ValueError(f"{path} holds no text")
    return found


def _text(record: Any) -> Prompt:
    if isinstance(record, dict):
        record = {fold(key): value for key, value in record.items() if value is not None}
    match record:
        case {"text": _, "messages": _}:
            raise ValueError('a record has both "text" and "messages"; keep one')
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": list(messages)}:
            return records.conversation(messages)
    raise ValueError(
        'a record of a corpus needs a "text" string or chat "messages"; for prompts that the '
        "target is to answer, use --prompts"
    )
