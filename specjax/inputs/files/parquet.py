"""This module reads the rows of a Parquet file as records."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.inputs.files import text


def read(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each row with its number, counted from 1."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(f'{path}: Parquet needs: pip install "specjax[parquet]"') from error
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(text.read_bytes(path)))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        text.require_small(path, sum(group.total_byte_size for group in groups))
        batches, size = [], 0
        for batch in file.iter_batches(batch_size=256):  # repeated values grow as they are unpacked
            text.require_small(path, size := size + batch.nbytes)
            batches.append(batch)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        yield from enumerate(map(_without_nulls, rows), 1)
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise ValueError(f"{path} is not a valid Parquet file: {error}") from error


def _without_nulls(value: Any) -> Any:
    """Returns a value without its null fields, at any depth.

    Parquet gives each object, such as a tool, the fields of all the others in its column.
    """
    if isinstance(value, dict):
        return {str(k): _without_nulls(v) for k, v in value.items() if v is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
