"""This module reads a training corpus: plain text, or records that each hold a text or a chat."""

from pathlib import Path
from typing import Any

from specjax.inputs import files
from specjax.inputs.chat import ChatPrompt
from specjax.inputs.files import records
from specjax.inputs.files.text import read_text, suffix_of


def read_corpus(path: Path) -> list[str | ChatPrompt]:
    """Returns a file's texts and chats. A chat keeps its last answer."""
    if (suffix := suffix_of(path)) in files.TABLES:
        raise ValueError(f'{path}: a corpus cannot be a table; save it as JSON Lines with a "text"')
    if suffix in (*files.JSON, files.PARQUET):
        found = [text for _, text in files.read_records(path, _text)]
    else:
        with files.errors_naming(path):
            found = [read_text(path, allow_fence=True)]
    if not (found := [each for each in found if not isinstance(each, str) or each.strip()]):
        raise ValueError(f"{path} holds no text")
    return found


def _text(given: Any) -> str | ChatPrompt:
    """Returns the text or the chat that one record of a corpus holds."""
    record = records.Record(list(given.items()) if isinstance(given, dict) else [("text", given)])
    text, messages = record.get("text"), record.get("messages")
    if text is not None and messages is not None:
        raise ValueError('a record has both "text" and "messages"; keep one')
    if isinstance(text, str):
        return text
    for name in records.CHAT_KEYS:
        if isinstance(messages := record.get(name), list):
            chat = records.with_chat_fields(records.conversation(messages, name), record)
            return chat if isinstance(chat, ChatPrompt) else ChatPrompt(chat)
    raise ValueError(
        'a record of a corpus needs a "text" string or chat "messages"; for prompts that the '
        "target is to answer, use --prompts"
    )
