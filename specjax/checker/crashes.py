"""Where in the user's code an exception was raised."""

import sysconfig
import traceback
from pathlib import Path

_LIBRARIES = ("stdlib", "purelib")


def cause_of(error: Exception) -> str:
    """Returns the exception's type, the first line of its message, and its place."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}{place_of(error)}: {first_line:.200}".removesuffix(": ")


def place_of(error: Exception) -> str:
    """Returns " at line N of FILE" for the innermost frame of the user's own code, or ""."""
    libraries = [str(Path(__file__).parents[1]), *(sysconfig.get_path(n) for n in _LIBRARIES)]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if not any(map(path.is_relative_to, libraries)) and not frame.filename.startswith(
            "<frozen"
        ):
            return f" at line {frame.lineno} of {path.name}"
    return ""
