"""This module describes an exception by the line of the user's code that raised it."""

import sysconfig
import traceback
from pathlib import Path

import specjax_kernels
import specjax_models


def cause_of(error: Exception) -> str:
    """Returns the exception's type, its place in the user's code and its message's first line."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}{place_of(error)}: {first_line:.200}".removesuffix(": ")


def place_of(error: Exception) -> str:
    """Returns " at line N of FILE" for the innermost frame of the user's code, or "" if none.

    Frames in this project, the standard library and installed packages are not the user's.
    """
    packages = [str(Path(__file__).parents[1]), *specjax_models.__path__, *specjax_kernels.__path__]
    libraries = [*packages, *(sysconfig.get_path(n) for n in ("stdlib", "purelib", "platlib"))]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if not (frame.filename.startswith("<frozen") or any(map(path.is_relative_to, libraries))):
            return f" at line {frame.lineno} of {path.name}"
    return ""
