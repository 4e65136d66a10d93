"""A bucket in memory, in place of the clients for gs:// and s3://."""

import contextlib
import io
from unittest import mock

import fsspec
from etils.epath import backend, gpath
from fsspec.registry import _registry


class Bucket(fsspec.AbstractFileSystem):
    """As a real one, it has no folders and renames nothing, and its client caches listings."""

    protocol, cachable = ("gs", "gcs", "s3"), False

    def __init__(self):
        super().__init__()
        self.files = {}
        self.before_write = lambda path: None

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        if path not in self.dircache:
            found = {}
            for key, content in self.files.items():
                if key.startswith(f"{path}/"):
                    name = f"{path}/{key.removeprefix(f'{path}/').partition('/')[0]}"
                    name = name.rstrip("/")  # so gcsfs lists the file that marks a folder
                    kind = "file" if name == key else "directory"
                    found[name] = {"name": name, "type": kind, "size": len(content)}
            self.dircache[path] = list(found.values())
        return [entry if detail else entry["name"] for entry in self.dircache[path]]

    def info(self, path, **_):
        if (path := self._strip_protocol(path)) in self.files:
            return {"name": path, "type": "file", "size": len(self.files[path])}
        if self.ls(path):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    @contextlib.contextmanager
    def open(self, path, mode):
        path = self._strip_protocol(path)
        if mode == "rb":
            self.info(path)
            yield io.BytesIO(self.files[path])
        else:
            assert mode == "wb"
            self.before_write(path)
            yield (file := io.BytesIO())
            self.files[path] = file.getvalue()

    def _rm(self, path):
        self.files.pop(path, None)

    def mv(self, *_, **__):
        raise AssertionError("a bucket renames nothing")

    def mkdir(self, *_, **__):
        raise AssertionError("a real client might create the bucket")

    makedirs = mkdir

    def upload(self, folder, path):
        for file in filter(lambda each: each.is_file(), folder.rglob("*")):
            self.files[f"{path}/{file.relative_to(folder)}"] = file.read_bytes()

    def download(self, path, folder):
        for key in filter(lambda each: each.startswith(f"{path}/"), self.files):
            (file := folder / key.removeprefix(f"{path}/")).parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_bytes(self.files[key])
        return folder


@contextlib.contextmanager
def installed(bucket):
    with (
        mock.patch.dict(_registry, dict.fromkeys(bucket.protocol, type(bucket))),
        mock.patch.object(gpath, "_is_tf_installed", lambda: False),
        mock.patch.object(backend.fsspec_backend, "_get_filesystem", lambda name: bucket),
    ):
        yield bucket
