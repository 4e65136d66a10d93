"""This module writes and reads numbered Orbax checkpoints, of which a folder keeps the newest.

Orbax only ever sees a local disk, where it writes a step under a temporary name and then renames
it. Its arrays go through TensorStore, which has its own clients and credentials, and which Orbax
connects to gs:// alone. So a step in a bucket is a copy of a local one, and it counts once its
commit file is there. The step before it is deleted only after that.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.errors import SaveError
from specjax.support.hosts import on_first_host
from specjax_models import storage
from specjax_models.contract.digests import array_digest

_COMMIT_FILE = "commit_success.txt"  # Orbax's own name for it
_METADATA_BYTES = 2**16
_SETTLING_SECONDS = 0.25


def write(
    folder: Path,
    prefix: str,
    header: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    step: int | None = None,
) -> None:
    """Writes a step, by default the next, and deletes the others. Every host must call it.

    The header gains the arrays' digests.

    Raises:
        OSError: If it cannot be written. The folder then holds the step that it held before.
    """

    def replace() -> None:
        last = newest(folder, prefix)
        path = folder / f"{prefix}_{(last or 0) + 1 if step is None else step}"
        _keep_only(folder, prefix, f"{prefix}_{last}")  # what a killed save left takes up room
        digests = {name: array_digest(array) for name, array in arrays.items()}
        write_step = _upload if storage.is_url(folder) else _write_locally
        write_step(path, {**header, "digests": digests}, arrays)
        _keep_only(folder, prefix, path.name)

    on_first_host(replace)


def newest(folder: Path, prefix: str) -> int | None:
    """Returns the number of the newest step that was written to its end, if there is one."""
    found = (re.fullmatch(rf"{prefix}_(\d+)", name) for name in storage.names(folder))
    steps = [int(match[1]) for match in found if match]
    if storage.is_url(folder):
        steps = [n for n in steps if _COMMIT_FILE in storage.names(folder / f"{prefix}_{n}")]
    return max(steps, default=None)


@contextlib.contextmanager
def local_step(folder: Path, prefix: str, step: int) -> Iterator[Path]:
    """Yields a step's local folder for `read_header` and `read_arrays`, downloading if need be."""
    path = folder / f"{prefix}_{step}"
    if not storage.is_url(path):
        yield path
        return
    with _staged(path) as local:
        storage.copy(path, local)
        yield local


def read_header(path: Path) -> Any:
    """Returns a step's header."""
    import orbax.checkpoint as ocp

    with _checkpointer() as checkpointer:
        return checkpointer.restore(path, ocp.args.Composite(header=ocp.args.JsonRestore())).header


def read_arrays(path: Path, header: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns a step's arrays, once they are seen to match the digests in its header."""
    import orbax.checkpoint as ocp

    with _checkpointer() as checkpointer:
        found = checkpointer.restore(path, ocp.args.Composite(arrays=ocp.args.PyTreeRestore()))
    for name, digest in header["digests"].items():
        if array_digest(found.arrays[name]) != digest:
            raise ValueError(f"{name} does not match its digest")
    return found.arrays


@contextlib.contextmanager
def reporting_damage(folder: Path, remedy: str = "") -> Iterator[None]:
    """Turns a failure to understand what was read from `folder` into a `SaveError`."""
    try:
        yield
    except (SaveError, PermissionError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise nothing narrower
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise SaveError(f"the state in {folder} is damaged ({cause}){remedy}") from error


def _keep_only(folder: Path, prefix: str, kept: str) -> None:
    for name in storage.names(folder):
        if name != kept and re.fullmatch(rf"{prefix}_\d+(\.orbax-checkpoint-tmp.*)?", name):
            storage.remove(folder / name)


def _upload(path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    with _staged(path) as local:
        _write_locally(local, header, arrays)
        (local / _COMMIT_FILE).unlink(missing_ok=True)
        try:
            storage.copy(local, path)
            storage.write(path, {_COMMIT_FILE: b""})
        except OSError:
            with contextlib.suppress(OSError):
                storage.remove(path)
            raise


def _write_locally(path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    import orbax.checkpoint as ocp  # slow to import, and most programs never save

    storage.make_folder(path.parent)
    _require_room(path, arrays)
    items = {"header": ocp.args.JsonSave(header), "arrays": ocp.args.PyTreeSave(dict(arrays))}
    with _without_repeated_errors():
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(path, ocp.args.Composite(**items))
        except (OSError, ValueError) as error:  # TensorStore raises the latter
            logging.getLogger("asyncio").addFilter(_is_not_a_failed_write)
            # Its other writes are still under way, and cannot be waited for.
            while partial := list(path.parent.glob(f"{path.name}.orbax-checkpoint-tmp*")):
                if not all(map(_removed, partial)):
                    break
                time.sleep(_SETTLING_SECONDS)
            found = re.search(r"os_error_code='(\d+)'", str(error))
            if number := int(found[1]) if found else getattr(error, "errno", None):
                raise OSError(number, os.strerror(number), str(path)) from error
            raise OSError(f"{path} could not be written: {error!s:.300}") from error


def _removed(folder: Path) -> bool:
    """Deletes a folder, and returns False if trying again would be of no use."""
    try:
        storage.remove(folder)
    except OSError as error:
        return error.errno == errno.ENOTEMPTY
    return True


def _require_room(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Refuses a step that would fill the disk. Zeros, as in an unused cache, take no room."""
    sizes = (np.count_nonzero(np.ravel(array).view(np.uint8)) for array in arrays.values())
    needed, disk = _METADATA_BYTES + sum(map(int, sizes)), shutil.disk_usage(path.parent)
    if disk.total and disk.free < needed:  # some mounts report no sizes
        amounts = f"about {needed / 1e6:,.2f} MB are needed, and {disk.free / 1e6:,.2f} MB are free"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} ({amounts})", str(path))


@contextlib.contextmanager
def _without_repeated_errors() -> Iterator[None]:
    """Silences Orbax's threads, which each print a traceback of the error that `save` raises."""
    logger, report = logging.getLogger("absl"), sys.unraisablehook

    def is_news(record: logging.LogRecord) -> bool:
        return not record.exc_info

    def report_others(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    logger.addFilter(is_news)
    sys.unraisablehook = report_others
    try:
        yield
        sys.unraisablehook = report  # after a failure it stays, since writes still end later
    finally:
        logger.removeFilter(is_news)


def _is_not_a_failed_write(record: logging.LogRecord) -> bool:
    """Returns False for a task of a failed save, which asyncio logs whenever it is collected."""
    return not (record.exc_info and ".orbax-checkpoint-tmp" in str(record.exc_info[1]))


@contextlib.contextmanager
def _staged(path: Path) -> Iterator[Path]:
    scratch = storage.scratch_folder()
    try:
        yield scratch / path.name
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _checkpointer() -> Any:
    """Returns an Orbax checkpointer that works alone, and waits for no other host."""
    import orbax.checkpoint as ocp

    host = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    alone = {"multiprocessing_options": options}
    handlers = ocp.handlers.create_default_handler_registry(
        header=ocp.JsonCheckpointHandler(**alone), arrays=ocp.PyTreeCheckpointHandler(**alone)
    )
    both = ocp.CompositeCheckpointHandler(
        handler_registry=handlers, composite_options=ocp.CompositeOptions(**alone)
    )
    return ocp.Checkpointer(both, **alone)
