"""This module reads and writes files on a local disk or in a cloud bucket.

Every failure is one `OSError` that names the file. A local path is a `pathlib.Path`, and a URL is
an `etils.epath.Path`. A bucket has no folders and no atomic rename, but each of its files appears
whole or not at all.
"""

import contextlib
import functools
import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import jax

_CLIENTS = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}
# `pathlib.Path("gs://bucket")` drops a slash, so a supported scheme may be followed by only one.
_URL = re.compile(rf"(?P<scheme>(?:{'|'.join(_CLIENTS)})(?=:/)|[A-Za-z][\w+.-]+(?=://)):/+")
_PIECE_BYTES = 2**25


def is_url(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` begins with a scheme, supported or not."""
    return _URL.match(os.fspath(path)) is not None


def locate(path: str | os.PathLike[str]) -> Path:
    """Returns the path object for a local path or a URL. The other functions here take its result.

    Raises:
        ValueError: For a URL whose scheme is not supported or whose client is not installed.
    """
    text = os.fspath(path)
    if (url := _URL.match(text)) is None:
        local = Path(text).expanduser()
        for part in local, *local.parents:
            if part.name in [f"{scheme}:" for scheme in _CLIENTS] and not part.exists():
                raise ValueError(f"{text} is a URL joined to a local path; give the URL alone")
        return local
    if (scheme := url["scheme"]) not in _CLIENTS:
        supported = ", ".join(f"{name}://" for name in _CLIENTS)
        raise ValueError(f"{text}: {scheme}:// is not supported; give a local path or {supported}")
    if not (rest := text[url.end() :]):
        raise ValueError(f"{text} names no bucket")
    if special := re.search(r"[*?[#]", rest):  # a client would read it as a pattern or a version
        raise ValueError(f"{text}: a URL cannot hold {special[0]!r}")
    _require_client(scheme, text)

    from etils import epath  # type: ignore[import-untyped]

    return cast(Path, epath.Path(f"{scheme}://{rest}"))


def absolute(path: str | os.PathLike[str]) -> Path:
    """Returns the path object for a local path or a URL, with a local path made absolute."""
    found = locate(path)
    return found if is_url(found) else found.resolve()


def names(folder: Path) -> list[str]:
    """Returns the sorted names in a folder, or an empty list if there is no such folder.

    A folder that cannot be listed raises `OSError`, where a client's `is_dir` would call it absent.
    """
    with errors_naming(folder):
        _forget_listings(folder)
        try:
            found = {child.name for child in folder.iterdir() if child != folder}
        except Exception as error:
            is_absent = isinstance(error, FileNotFoundError | NotADirectoryError)
            if is_absent or type(error).__name__ == "NotFoundError":  # TensorFlow's
                return []
            raise
        # A bucket may mark a folder with an empty file, which is listed as its own child.
        return sorted(n for n in found if n != folder.name or (folder / n).exists())


def is_file(path: Path) -> bool:
    """Returns whether there is a file at `path`, without trusting a client's cached listing."""
    with errors_naming(path):
        _forget_listings(path)
        return path.is_file()


def read(path: Path) -> bytes:
    """Returns the content of a file."""
    with errors_naming(path):
        _forget_listings(path)
        return path.read_bytes()


def make_folder(folder: Path) -> None:
    """Creates a local folder and its parents. A URL is skipped, lest its client create a bucket."""
    if not is_url(folder):
        folder.mkdir(parents=True, exist_ok=True)


def write(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Writes files into a folder. They appear in the order given, each whole or not at all.

    `contents` maps each file's name to its bytes. On a local disk, no old file is replaced unless
    there is room for all the new ones.
    """
    if is_url(folder):
        for name, content in contents.items():
            with errors_naming(folder / name):
                (folder / name).write_bytes(content)
        return
    host = jax.process_index()  # hosts may share the folder
    partial = {
        name: (folder / name).with_name(f".{Path(name).name}.{host}.partial") for name in contents
    }
    try:
        for name, content in contents.items():
            make_folder(partial[name].parent)
            with errors_naming(folder / name), partial[name].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for name in contents:
            with errors_naming(folder / name):
                partial[name].replace(folder / name)
    finally:
        for path in partial.values():
            with contextlib.suppress(OSError):
                path.unlink()


def copy(source: Path, destination: Path) -> None:
    """Copies a file, or a folder with all that it holds. A failure may leave a partial copy."""
    with errors_naming(source):
        is_folder = source.is_dir()
    if is_folder:
        for name in names(source):
            copy(source / name, destination / name)
        return
    make_folder(destination.parent)
    with (
        errors_naming(source, destination),
        source.open("rb") as old,
        destination.open("wb") as new,
    ):
        shutil.copyfileobj(old, new, _PIECE_BYTES)


def remove(folder: Path) -> None:
    """Deletes a folder with all that it holds, if there is one."""
    with errors_naming(folder), contextlib.suppress(FileNotFoundError):
        _forget_listings(folder)
        if is_url(folder):
            cast(Any, folder).rmtree()
        else:
            shutil.rmtree(folder)


def scratch_folder() -> Path:
    """Returns a new local folder, which is deleted at the latest when the process ends."""
    return Path(tempfile.mkdtemp(dir=_scratch_root().name))


def remove_scratch_folders() -> None:
    """Deletes all scratch folders now, for a process that will end without its exit handlers."""
    if _scratch_root.cache_info().currsize:
        _scratch_root().cleanup()
        _scratch_root.cache_clear()


@contextlib.contextmanager
def errors_naming(path: Path, destination: Path | None = None) -> Iterator[None]:
    """Turns a failure to read, write or copy `path` into an `OSError` that names it."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each bucket's client has exceptions of its own
        if isinstance(error, OSError) and error.errno:
            to = destination and str(destination)
            raise OSError(error.errno, error.strerror, str(path), None, to) from error
        kind = type(error) if type(error) in (FileNotFoundError, PermissionError) else OSError
        where = f"{path} -> {destination}" if destination else path
        raise kind(f"{where}: {type(error).__name__}: {error!s:.300}") from error


@functools.cache
def _scratch_root() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="specjax-", ignore_cleanup_errors=True)


def _require_client(scheme: str, url: str) -> None:
    """Raises ValueError, naming the package to install, if nothing can open URLs of `scheme`."""
    import fsspec  # type: ignore[import-untyped]

    try:
        fsspec.get_filesystem_class("gcs" if scheme == "gs" else scheme)  # as epath asks for it
    except ImportError as error:
        if importlib.util.find_spec("tensorflow") is None:  # which epath would use in its place
            raise ValueError(
                f"{url} needs a client for {scheme}://: pip install {_CLIENTS[scheme]}"
            ) from error


def _forget_listings(path: Path) -> None:
    """Drops the client's cached listings, which would hide what another process has written."""
    if file_system := getattr(getattr(path, "_backend", None), "fs", None):
        file_system(path).invalidate_cache()
