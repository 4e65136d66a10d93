"""This package puts the engines of the side-by-side benchmark behind one interface."""

import dataclasses
import subprocess
import tempfile
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Output:
    """An `Output` holds the new tokens, and the bytes of weights that all their passes read."""

    tokens: list[int]
    bytes_read: int


def bandwidth(threads: int) -> float:
    """Returns the bytes per second that so many threads can read from memory."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("bandwidth.cc"), Path(folder) / "bandwidth"
        subprocess.run(["c++", "-O2", "-std=c++17", "-pthread", source, "-o", program], check=True)
        return float(subprocess.check_output([program, str(threads)]))
