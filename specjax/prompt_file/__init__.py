"""Reads `--prompts FILE`. Whatever is wrong with it is a ValueError that names the place."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from specjax.prompt_file import plain, records, table
from specjax.prompt_file.source import Entry, LineError, read_text
from specjax.prompts import Prompt

READERS: dict[str, Callable[[str], Iterable[tuple[int, Entry]]]] = {
    ".jsonl": records.read,
    ".ndjson": records.read,
    ".json": records.read,
    ".csv": table.read,
    ".tsv": table.read,
    ".txt": plain.read,
}

_Item = TypeVar("_Item")


def read_prompts(path: Path) -> list[Prompt]:
    return [prompt for _, prompt in read_numbered(path)]


def read_numbered(path: Path) -> list[tuple[int, Prompt]]:
    """Each prompt with the line, counted from 1, on which its record or row starts."""
    return read_entries(path, lambda entry: entry.prompt)


def read_entries(path: Path, convert: Callable[[Entry], _Item]) -> list[tuple[int, _Item]]:
    found = []
    with naming(path):
        if path.is_dir():
            raise ValueError(f"{path} is a folder, not a prompt file")
        read = READERS.get(path.suffix.strip().lower())
        if read is None:
            raise ValueError(f"{path}: a prompt file must end in one of {', '.join(READERS)}")
        for line, entry in read(read_text(path)):
            try:
                found.append((line, convert(entry)))
            except ValueError as error:
                raise LineError(line, str(error)) from error
    if not found:
        raise ValueError(f"{path} holds no prompts")
    return found


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from error
    except LineError as error:
        raise ValueError(f"{path}, line {error.line}: {error}") from error
