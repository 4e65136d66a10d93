"""This module turns a file of any format into bytes, text and lines."""

import gzip
import json
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

MAX_BYTES = 256 * 2**20

# In a file that is not UTF-8, these show another script, damaged UTF-8, or no encoding at all.
_NOT_WINDOWS_1252 = re.compile(rb"[\x80-\xff]{3}|[\xc2-\xdf][\x80-\xbf]|[\0\x81\x8d\x8f\x90\x9d]")


class LineError(ValueError):
    """A `LineError` is a fault at a known line. `errors_naming` adds the file's name."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def suffix_of(path: Path) -> str:
    """Returns the extension that gives a file's format, such as ".jsonl" for "a.JSONL.gz"."""
    return Path(fold(path.name).removesuffix(".gz")).suffix


def read_bytes(path: Path) -> bytes:
    """Returns a file's content, unpacked if its name ends in .gz."""
    require_small(path, path.stat().st_size)
    raw = bytearray()
    with gzip.open(path) if fold(path.name).endswith(".gz") else path.open("rb") as file:
        try:
            while piece := file.read(2**16):  # a pipe or an archive has no size until it is read
                raw += piece
                require_small(path, len(raw))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is not a whole gzip file: {error}") from error
    return bytes(raw)


def require_small(path: Path, size: int) -> None:
    """Raises ValueError if `size` bytes are more than a file may hold."""
    if size > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 2**20} MiB; split it")


def read_text(path: Path, *, allow_fence: bool = False) -> str:
    """Returns a file's decoded text, without byte-order marks and with uniform line endings.

    Raises:
        LineError: If it is not text in a known encoding, or, without `allow_fence`, if a Markdown
            code fence surrounds it.
    """
    text = _decoded(read_bytes(path), path).replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub("(?m)^\ufeff+", "", text)  # joined files have a byte-order mark on several lines
    if (at := text.find("\0")) >= 0:
        problem = "a NUL character, so this is not text in a known encoding; save it as UTF-8"
        raise LineError(text.count("\n", 0, at) + 1, problem)
    fence = None if allow_fence else re.match(r"\s*```\w* *\n", text)
    if fence and text.rstrip().endswith("\n```"):
        problem = "the file is wrapped in a Markdown code fence; remove both ``` lines"
        raise LineError(fence[0].count("\n"), problem)
    return text


def lines(text: str) -> Iterator[str]:
    """Yields the lines. str.splitlines would also cut at U+2028, which a prompt may hold."""
    return (match[0] for match in re.finditer(r".+\n?|\n", text))


def fold(name: str) -> str:
    """Returns a name in lower case and without surrounding spaces, for comparing."""
    return name.strip().lower()


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the pairs as a dict, and raises if a key repeats."""
    record = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {json.dumps(key[:60])} appears twice; keep one")
        record[key] = value
    return record


def _decoded(raw: bytes, path: Path) -> str:
    """Decodes the bytes by their byte-order mark, as UTF-8, or as Windows-1252 with a warning."""
    from bs4.dammit import UnicodeDammit  # most runs read no file

    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"])
    expected = decoded.detector.sniffed_encoding or "utf-8"  # that of the byte-order mark
    if raw and (decoded.original_encoding != expected or decoded.contains_replacement_characters):
        intact = raw.decode(expected, "replace").partition("\ufffd")[0]
        line = 1 + len(re.findall(r"\r\n?|\n", intact))
        if decoded.detector.sniffed_encoding or _NOT_WINDOWS_1252.search(raw):
            raise LineError(line, f"not {expected.upper()}; save the file as UTF-8")
        warnings.warn(f"{path}, line {line}: not UTF-8; reading it as Windows-1252", stacklevel=1)
    return decoded.unicode_markup or ""
