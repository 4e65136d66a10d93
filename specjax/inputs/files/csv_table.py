"""This module reads CSV and TSV. The header, and not the extension, gives the delimiter."""

import csv
import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice

from specjax.inputs.files.records import Record
from specjax.inputs.files.text import MAX_BYTES, LineError, fold, lines

MAX_TITLE_LINES = 20
# The delimiter of a table with one column. Such a header does not show which delimiter the
# spreadsheet used and quoted, so rows must not be split at all, and no text holds NUL.
_NO_DELIMITER = "\0"
_DELIMITERS = ",;\t|"
_BLANK = ",; \t\n"
_QUOTING = 'quote a cell that holds a delimiter, a line break or ", and double each " in it'


def read(text: str, column: str) -> list[tuple[int, Record]]:
    """Returns each row with its line. The header is the line that names the `column`."""
    limit = csv.field_size_limit(MAX_BYTES)  # shared by the whole process
    try:
        return list(_records(text, fold(column))) if text.strip() else []
    finally:
        csv.field_size_limit(limit)


def looks_like_header(line: str, column: str) -> bool:
    """Returns whether a line looks like a table's header, and not like a prompt.

    It must have a cell that names the column, and no three words in a row.
    """
    return _delimiter(line, column, _DELIMITERS) is not None and not re.search(r"\w \w+ \w", line)


def _records(text: str, column: str) -> Iterator[tuple[int, Record]]:
    """Yields each row below the header with its line, and refuses one that does not match it."""
    start, delimiter = _find_header(text, column)
    _, header = next(_rows(text, start, delimiter, spaced=True))
    names = [fold(cell) for cell in header]
    if names.count(column) != 1:
        raise LineError(start, f'{names.count(column)} columns are named "{column}"; keep one')
    named = max(index for index, name in enumerate(names, 1) if name)
    rows = _rows(text, start, delimiter, spaced=_is_spaced(text, start, delimiter))
    for index, (number, cells) in enumerate(islice(rows, 1, None)):
        # Under a title that reads "Prompt", the real header would pass for the first row.
        is_header = index == 0 and looks_like_header(",".join(cells), column)
        if is_header or list(map(fold, cells)) == names:
            raise LineError(number, f"a second header follows the one on line {start}; keep one")
        if len(cells) < len(names):
            problem = f"the row has only {len(cells)} of the header's {len(names)} cells"
            raise LineError(number, f"{problem}; {_QUOTING}")
        if len(cells) > len(names) or "".join(cells[named:]).strip():
            raise LineError(number, f"the row has more cells than the header's {named}; {_QUOTING}")
        yield number, Record(list(zip(names, cells, strict=True)))


def _find_header(text: str, column: str) -> tuple[int, str]:
    """Returns the header's line number and delimiter."""
    candidates, title = _DELIMITERS, None
    for number, line in islice(_filled_lines(text, 1), MAX_TITLE_LINES + 1):
        if stated := re.fullmatch(r'(?i)"?sep=([^" \n])"?[,;\t ]*\n', line):
            candidates = stated[1]
        elif delimiter := _delimiter(line, column, candidates):
            if title:
                _skip_title(*title, number, line, delimiter)
            return number, delimiter
        else:
            title = title or (number, line)
    number, line = title or (1, "")
    problem = f'no column is named "{column}" in {line.strip()[:60]!r} or below it'
    raise LineError(number, f"{problem}; name another with --prompt-key")


def _skip_title(first: int, title: str, start: int, header: str, delimiter: str) -> None:
    """Warns that a title above the header is skipped, or refuses if it could be the header.

    In a table with no prompt column, a data cell that reads "prompt" would pass for the header, and
    the real header for a title. A title is therefore refused if it is as wide as the header.
    """
    # A comma with a space after it belongs to a sentence.
    width = sum(bool(cell[:1].strip()) for cell in _cells(title, delimiter))
    if width >= len(_cells(header, delimiter)) > 1:
        problem = f"this row is too wide for a title, yet the prompt's column is on line {start}"
        raise LineError(first, f"{problem}; make the header the first row")
    warnings.warn(f"skipping what is above the prompt file's header, line {start}", stacklevel=1)


def _delimiter(line: str, column: str, candidates: str) -> str | None:
    """Returns the delimiter of a line that names the column, and None for any other line."""
    edge = f"[{re.escape(candidates)}]"
    cell = re.search(rf"(?i)(^|{edge}) *{re.escape(column)} *($|{edge})", line.replace('"', ""))
    if cell is None:
        return None
    if not cell[1] + cell[2]:
        return _NO_DELIMITER if candidates == _DELIMITERS else candidates
    # The other columns' names are left out, since one may hold a comma in a table of semicolons.
    return csv.Sniffer().sniff(f"{cell[1]} {cell[2]}", candidates).delimiter


def _is_spaced(text: str, start: int, delimiter: str) -> bool:
    """Returns whether a table is typed as `a, b`, so that spaces after delimiters are dropped."""
    rows = [_cells(line, delimiter) for _, line in islice(_filled_lines(text, start), 2)]
    return all(any(cell.startswith(" ") for cell in cells[1:]) for cells in rows)


def _filled_lines(text: str, start: int) -> Iterator[tuple[int, str]]:
    """Yields each line from `start` on that is not blank, with its number."""
    rest = islice(enumerate(lines(text), 1), start - 1, None)
    return ((number, line) for number, line in rest if line.strip(_BLANK + '"'))


def _rows(
    text: str, start: int, delimiter: str, *, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yields the cells of each row from line `start` on that is not blank, with its line."""
    rest = islice(lines(text), start - 1, None)
    header = re.sub(r'" +(?=[,;\t|]|$)', '"', next(rest))  # strict refuses a space after a quote
    reader = csv.reader(
        chain([header], rest), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number = start
    try:
        for cells in reader:
            # With no delimiter, a blank row such as ",," arrives as one cell.
            if "".join(cells).strip(_BLANK if delimiter == _NO_DELIMITER else None):
                yield number, cells
            number = start + reader.line_num
    except csv.Error as error:
        problem = "a quote is not closed, or text follows the closing quote"
        raise LineError(number, f"{problem}; {_QUOTING}") from error


def _cells(line: str, delimiter: str) -> list[str]:
    """Returns the cells at the start of one line, which need not be valid CSV."""
    start = line[:100_000].partition("\n")[0]  # within the csv module's default limit on a cell
    return next(csv.reader([start], delimiter=delimiter))
