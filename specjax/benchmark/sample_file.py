"""This module saves a run's samples as they come, so that an interruption loses one batch."""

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
SAMPLES = "samples.jsonl"


@dataclasses.dataclass
class FolderForPlan(os.PathLike[str]):
    """A `FolderForPlan` is a folder in `parent` whose name is a digest of the run's plan.

    `SampleFile` sets the name once the plan is known, so two different runs never share a folder.
    """

    parent: Path
    key: str  # a digest of what sets the run apart besides its plan
    name: str = dataclasses.field(default="", compare=False)

    def __fspath__(self) -> str:
        return str(self.parent / self.name)


class SampleFile:
    """A `SampleFile` holds a run's samples, and keeps them in samples.jsonl in its folder.

    The file's first line is the plan: everything that defines the run. Each other line holds one
    batch's samples for all the settings of one point. If the file exists, its samples are read back
    and its plan must match. Without a folder, the samples stay in memory.
    """

    def __init__(self, folder: str | os.PathLike[str] | None, plan: Mapping[str, Any]) -> None:
        self.samples: list[Sample] = []
        self.manifests: dict[int, Any] = {}  # each setting's first, by the setting's index
        if isinstance(folder, FolderForPlan):
            folder.name = text_digest([folder.key, plan])[:8]
        self.folder = None if folder is None else local_folder(folder)
        if self.folder is not None and jax.process_count() > 1:
            raise ValueError("several hosts cannot share a log: give no folder, and call `save`")
        if self.folder is not None:
            self._open(self.folder, json.loads(json.dumps(plan)))

    def add(self, samples: Sequence[Sample], manifests: Mapping[int, Any]) -> None:
        """Appends one batch's samples, and the manifests of settings that have none yet.

        If the write fails, the file is left as it was.
        """
        new = [[index, each] for index, each in manifests.items() if index not in self.manifests]
        line = json.dumps({"samples": list(map(dataclasses.asdict, samples)), "manifests": new})
        self._remember(json.loads(line))
        if self.folder is not None:
            size = (path := self.folder / SAMPLES).stat().st_size
            try:
                with storage.errors_naming(path), path.open("ab") as file:
                    file.write(f"{line}\n".encode())
            except OSError:
                os.truncate(path, size)
                raise

    def _remember(self, entry: Mapping[str, Any]) -> None:
        """Adds the samples and manifests of one parsed line to those in memory."""
        self.samples += [Sample(**each) for each in entry["samples"]]
        self.manifests.update(entry["manifests"])

    def _open(self, folder: Path, plan: Mapping[str, Any]) -> None:
        """Reads back the folder's samples, or starts a new file if there are none.

        Raises:
            ValueError: If the folder holds other files, a damaged file or a run with another plan.
        """
        if folder.is_file():
            raise ValueError(f"{folder} is a file, and a benchmark needs a folder")
        folder.mkdir(parents=True, exist_ok=True)
        path, lines = folder / SAMPLES, []
        if path.exists():
            *lines, torn = path.read_bytes().split(b"\n")
        elif found := sorted(f.name for f in folder.iterdir() if not f.name.startswith(".")):
            raise ValueError(f"{folder} holds {found[0]!r} and no benchmark; give a new folder")
        for number, line in enumerate(lines or [b""] * path.exists(), 1):
            try:
                entry = json.loads(line)
                if number > 1:
                    self._remember(entry)
                else:
                    version, before = entry["format_version"], dict(entry["plan"])
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                raise ValueError(f"{path}, line {number} is damaged; give a new folder") from error
            if number == 1:
                require_version(path, version)
        if not self.samples:
            header = json.dumps({"format_version": FORMAT_VERSION, "plan": plan})
            storage.write(folder, {SAMPLES: f"{header}\n".encode()})
            return
        # The files of specjax 0.1 record neither the code nor the version of transformers.
        before.setdefault("code", plan.get("code"))
        if before.get("software") == [s for s in plan["software"] if "transformers" not in s]:
            before["software"] = plan["software"]
        if differing := [name for name in plan if before.get(name) != plan[name]]:
            raise ValueError(
                f"{folder} holds a benchmark that differs in its {', '.join(differing)}. Resume it "
                "as it began, or give a new folder"
            )
        if torn:  # an unfinished last line: the run was killed as it wrote
            os.truncate(path, path.stat().st_size - len(torn))


def local_folder(folder: str | os.PathLike[str]) -> Path:
    """Returns the folder as a local path, and raises ValueError if it is a URL."""
    if storage.is_url(folder):
        raise ValueError(
            f"{os.fspath(folder)} is a URL, and a running benchmark appends to a local file: give "
            "a local folder, and then copy it or call `Benchmark.save` with the URL"
        )
    return storage.locate(folder)


def require_version(path: Path, version: Any) -> None:
    """Raises ValueError if the file's format version is not the one that this code reads."""
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r:.20}, and this specjax reads version "
            f"{FORMAT_VERSION}"
        )
