"""This module keeps the kernels' block sizes, in a table by kernel, back end and device kind.

The sizes change the speed and the order of sums, and nothing else:

- `lines`: the most query lines (a line is one head at one position) in a tile.
- `slots`, `block_bytes`: how much of the keys is read at once, and as much again of the values.
- `stages`: how many such blocks are being copied at a time.
- `programs`: each row's cache is split until there are so many programs. On a TPU, the cores.
- `rows`, `tile`: the rows and the tokens of logits that one program takes.
- `warps`: the number of warps in one Triton program.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
from jax.extend.backend import get_default_device

FORMAT = 1
TABLE = Path(__file__).with_name("blocks.json")

_forced = jax.make_user_context(())  # part of the key under which `jax.jit` keeps its traces


@dataclasses.dataclass(frozen=True)
class Entry:
    """An `Entry` holds the block sizes for one kernel, back end and kind of device."""

    kernel: str  # "attention" or "residual"
    backend: str  # an interpreter takes the sizes of the back end that it imitates
    device: str  # a `device_kind`, or "default"
    sizes: dict[str, int]
    tuned: str | None = None  # what chose the sizes, or None if they were never timed

    @property
    def key(self) -> tuple[str, str, str]:
        """Returns the kernel, back end and device by which the table finds this entry."""
        return self.kernel, self.backend, self.device


def lookup(kernel: str, backend: str) -> Entry:
    """Returns the block sizes for the device being compiled for, with any that `using` has set."""
    device = jax.sharding.get_abstract_mesh().abstract_device or get_default_device()
    table, backend = _packaged(), backend.removesuffix("-interpret")
    entry = table.get((kernel, backend, device.device_kind)) or table[kernel, backend, "default"]
    forced = {name: size for of, name, size in _forced.value if of == kernel}
    if unknown := forced.keys() - entry.sizes.keys():
        raise ValueError(f"{backend}'s {kernel} has no size {', '.join(sorted(unknown))}")
    return dataclasses.replace(entry, sizes=entry.sizes | forced, tuned=None) if forced else entry


@contextlib.contextmanager
def using(kernel: str, sizes: Mapping[str, int]) -> Iterator[None]:
    """Overrides some of a kernel's block sizes in everything that is traced inside the context."""
    if kernel not in (kernels := sorted({entry.kernel for entry in _packaged().values()})):
        raise ValueError(f"unknown kernel {kernel!r}; choose from {', '.join(kernels)}")
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"the size {name} must be a positive integer, not {size!r:.60}")
    with _forced((*_forced.value, *((kernel, *item) for item in sizes.items()))):
        yield


def largest_divisor(count: int, most: int) -> int:
    """Returns the largest block of at most `most` that divides `count` evenly, or else 1."""
    return max(size for size in range(1, max(1, min(count, most)) + 1) if count % size == 0)


def read(path: Path = TABLE) -> dict[tuple[str, str, str], Entry]:
    """Returns the entries of a table's file by their keys. By default it is the packaged table."""
    table = json.loads(path.read_text(encoding="utf-8"))
    if table.get("format") != FORMAT:
        raise ValueError(f"{path} has format {table.get('format')}; this version reads {FORMAT}")
    entries = [Entry(**fields) for fields in table["entries"]]
    return {entry.key: entry for entry in entries}


def record(entry: Entry, path: Path = TABLE) -> None:
    """Adds or replaces an entry in a table's file, for later processes to read.

    A new file starts as a copy of the packaged table.
    """
    table = read(path if path.exists() else TABLE) | {entry.key: entry}
    lines = ",\n".join(f"    {json.dumps(dataclasses.asdict(table[key]))}" for key in sorted(table))
    text = f'{{\n  "format": {FORMAT},\n  "entries": [\n{lines}\n  ]\n}}\n'
    path.write_text(text, encoding="utf-8")


_packaged = functools.cache(read)
