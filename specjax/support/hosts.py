"""This module coordinates writes to a folder that several hosts share."""

from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

_MESSAGE_BYTES = 1024


def on_first_host(write: Callable[[], None]) -> None:
    """Calls `write` on process 0, while the others wait. Every process must call this.

    It begins once all have arrived, so none is still reading. If it fails, all of them raise.
    """
    if jax.process_count() == 1:
        return write()
    _broadcast("")
    if jax.process_index() > 0:
        if failure := _broadcast(""):
            raise OSError(f"process 0 could not write: {failure}")
        return None
    try:
        write()
    except Exception as error:
        _broadcast(f"{type(error).__name__}: {error}")
        raise
    _broadcast("")


def _broadcast(text: str) -> str:
    """Returns the text of process 0, once every process has called this."""
    padded = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    with jax.set_mesh(None):
        found = multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.int32))
    return found.astype(np.int32).tobytes().decode(errors="replace").rstrip()
