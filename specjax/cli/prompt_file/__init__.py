"""Reads `--prompts FILE`. Whatever is wrong with it is a ValueError that names the place."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from specjax.cli.prompt_file import plain, records, table
from specjax.cli.prompt_file.source import LineError, read_text
from specjax.prompts import Prompt

READERS: dict[str, Callable[[str], Iterable[tuple[int, Prompt]]]] = {
    ".jsonl": records.read,
    ".ndjson": records.read,
    ".json": records.read,
    ".csv": table.read,
    ".tsv": table.read,
    ".txt": plain.read,
}


def read_prompts(path: Path) -> list[Prompt]:
    return [prompt for _, prompt in read_numbered(path)]


def read_numbered(path: Path) -> list[tuple[int, Prompt]]:
    """Each prompt with the line, counted from 1, on which its record or row starts."""
    with naming(path):
        if path.is_dir():
            raise ValueError(f"{path} is a folder, not a prompt file")
        read = READERS.get(path.suffix.strip().lower())
        if read is None:
            raise ValueError(f"{path}: a prompt file must end in one of {', '.join(READERS)}")
        prompts: list[tuple[int, Prompt]] = list(read(read_text(path)))
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from error
    except LineError as error:
        raise ValueError(f"{path}, line {error.line}: {error}") from error
