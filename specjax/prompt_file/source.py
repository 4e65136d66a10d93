"""From a file to its text and lines, for every format."""

import codecs
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

MAX_BYTES = 256 * 2**20


class LineError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Entry(NamedTuple):
    """A prompt, and the keys or columns of its record with their values."""

    prompt: Any
    fields: Sequence[tuple[str, Any]] = ()

    def field(self, name: str) -> Any:
        """None if it is absent or empty."""
        found = [value for key, value in self.fields if fold(key) == name]
        if len(found) > 1:
            raise ValueError(f'"{name}" appears {len(found)} times; keep one')
        return None if found in ([], [""]) else found[0]


def read_text(path: Path, *, fenced: bool = False) -> str:
    """With `fenced`, a Markdown code fence around it all is part of the text."""
    text = _tidy(_decode(_bytes(path), path))
    if (at := text.find("\0")) >= 0:
        problem = "a NUL character, so this is not text in a known encoding; save it as UTF-8"
        raise LineError(text.count("\n", 0, at) + 1, problem)
    fence = None if fenced else re.match(r"\s*```\w* *\n", text)
    if fence and text.rstrip().endswith("\n```"):
        problem = "the file is wrapped in a Markdown code fence; remove both ``` lines"
        raise LineError(fence[0].count("\n"), problem)
    return text


def lines(text: str) -> Iterator[str]:
    """Not str.splitlines, which also cuts at U+2028 and others that a prompt may hold."""
    return (match[0] for match in re.finditer(r".+\n?|\n", text))


def fold(name: str) -> str:
    return name.strip().lower()


def _bytes(path: Path) -> bytearray:
    raw, size = bytearray(), path.stat().st_size
    if size <= MAX_BYTES:
        with path.open("rb") as file:  # in pieces, since a pipe has no size until it is read
            while len(raw) <= MAX_BYTES and (piece := file.read(2**16)):
                raw += piece
    if max(size, len(raw)) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 2**20} MiB; split it")
    return raw


def _decode(raw: bytearray, path: Path) -> str:
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "UTF-16" if is_utf16 else "UTF-8"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = _tidy(raw[: error.start].decode(encoding)).count("\n") + 1
        text = raw.decode("cp1252", "replace")
        # Valid UTF-8 elsewhere means damage, and runs of high bytes mean another script.
        if (
            is_utf16
            or "\0" in text
            or "\ufffd" in text
            or re.search(rb"[\x80-\xff]{3}|[\xc2-\xdf][\x80-\xbf]", raw)
        ):
            raise LineError(line, f"not {encoding}; save the file as UTF-8") from error
    warnings.warn(f"{path}, line {line}: not UTF-8; reading the file as Windows-1252", stacklevel=1)
    return text


def _tidy(text: str) -> str:
    """A byte-order mark may start any line, since files get joined."""
    return re.sub("(?m)^\ufeff+", "", text.replace("\r\n", "\n").replace("\r", "\n"))
