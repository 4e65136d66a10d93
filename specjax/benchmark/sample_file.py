"""The samples of a run so far, on disk, so that an interrupted one loses a batch at most."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from specjax.benchmark.records import Sample
from specjax_models import storage
from specjax_models.contract.digests import text_digest

FORMAT_VERSION = 1
LOG = "samples.jsonl"


@dataclasses.dataclass
class FolderForPlan(os.PathLike[str]):
    """A folder in `parent` that `Logbook` names after its plan, so that it never holds another."""

    parent: Path
    key: str  # a digest of whatever else sets the run apart
    name: str = dataclasses.field(default="", compare=False)

    def __fspath__(self) -> str:
        return str(self.parent / self.name)


class Logbook:
    """The first line is the plan. Each of the others is one batch of all a point's settings."""

    def __init__(self, folder: str | os.PathLike[str] | None, plan: Mapping[str, Any]) -> None:
        self.samples: list[Sample] = []
        self.manifests: dict[int, Any] = {}  # the first of each setting
        if isinstance(folder, FolderForPlan):
            folder.name = text_digest([folder.key, plan])[:8]
        self.folder = None if folder is None else local_folder(folder)
        if self.folder is not None and jax.process_count() > 1:
            raise ValueError("several hosts cannot share a log: give no folder, and call `save`")
        if self.folder is not None:
            self._open(self.folder, json.loads(json.dumps(plan)))

    def add(self, samples: Sequence[Sample], manifests: Mapping[int, Any]) -> None:
        new = [[index, each] for index, each in manifests.items() if index not in self.manifests]
        line = json.dumps({"samples": list(map(dataclasses.asdict, samples)), "manifests": new})
        self._take(json.loads(line))
        if self.folder is not None:
            size = (path := self.folder / LOG).stat().st_size
            try:
                with storage.errors_naming(path), path.open("ab") as file:
                    file.write(f"{line}\n".encode())
            except OSError:
                os.truncate(path, size)
                raise

    def _take(self, entry: Mapping[str, Any]) -> None:
        self.samples += [Sample(**each) for each in entry["samples"]]
        self.manifests.update(entry["manifests"])

    def _open(self, folder: Path, plan: Mapping[str, Any]) -> None:
        if folder.is_file():
            raise ValueError(f"{folder} is a file, and a benchmark needs a folder")
        folder.mkdir(parents=True, exist_ok=True)
        path, lines = folder / LOG, []
        if path.exists():
            *lines, torn = path.read_bytes().split(b"\n")
        elif found := sorted(f.name for f in folder.iterdir() if not f.name.startswith(".")):
            raise ValueError(f"{folder} holds {found[0]!r} and no benchmark; give a new folder")
        for number, line in enumerate(lines or [b""] * path.exists(), 1):
            try:
                entry = json.loads(line)
                if number > 1:
                    self._take(entry)
                else:
                    version, before = entry["format_version"], dict(entry["plan"])
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                raise ValueError(f"{path}, line {number} is damaged; give a new folder") from error
            if number == 1:
                require_version(path, version)
        if not self.samples:
            header = json.dumps({"format_version": FORMAT_VERSION, "plan": plan})
            storage.write(folder, {LOG: f"{header}\n".encode()})
            return
        # The logs of specjax 0.1 record neither the code nor the version of transformers.
        before.setdefault("code", plan["code"])
        if before.get("software") == [s for s in plan["software"] if "transformers" not in s]:
            before["software"] = plan["software"]
        if differing := [name for name in plan if before.get(name) != plan[name]]:
            raise ValueError(
                f"{folder} holds a benchmark that differs in its {', '.join(differing)}. Resume it "
                "as it began, or give a new folder"
            )
        if torn:  # the run was killed as it wrote
            os.truncate(path, path.stat().st_size - len(torn))


def local_folder(folder: str | os.PathLike[str]) -> Path:
    """Returns the folder for a log, and refuses a URL."""
    if storage.is_url(folder):
        raise ValueError(
            f"{os.fspath(folder)} is a URL, and a running benchmark appends to a local file: give "
            "a local folder, and then copy it or call `Benchmark.save` with the URL"
        )
    return storage.locate(folder)


def require_version(path: Path, version: Any) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r:.20}, and this specjax reads version "
            f"{FORMAT_VERSION}"
        )
