"""This module keeps the benchmark's JSON file, which is whole at every moment."""

import json
import os
from pathlib import Path
from typing import Any

from accelerator import summary
from accelerator.runner import Entry

FORMAT = 2


class Report:
    """A `Report` holds all results so far, and writes them to `path` after each change.

    Args:
        options: The options that the results depend on.
        earlier: The file of a run to go on from.

    Raises:
        ValueError: If that file is no report, or was made with other options.
    """

    def __init__(self, path: Path, options: dict[str, Any], earlier: Path | None = None) -> None:
        self._path, self._shown = path, dict[str, int]()
        self.contents: dict[str, Any] = {"format": FORMAT, "rehearsal": options["tiny"]}
        self.contents |= {"options": options, "correctness": None, "targets": []}
        self.contents |= {"composed_speedups": {}, "commands": [], "jobs": {}}
        if earlier is not None:
            self.contents = _read(earlier, options)

    def begin(self, command: dict[str, Any], names: list[str]) -> None:
        """Notes a command, and lists as "pending" those of the plan's jobs that are new."""
        self.contents["commands"].append(command)
        for name in names:
            self.contents["jobs"].setdefault(name, {"status": "pending", "records": []})
        self._save()

    def has_ended(self, name: str) -> bool:
        """Returns whether a job has had its chance. One that was cut short has not."""
        return self.contents["jobs"][name]["status"] in ("done", "crashed", "late")

    def update(self, name: str, entry: Entry) -> None:
        """Saves a job's entry as it now is, and prints what is new in it."""
        self.contents["jobs"][name] = entry | {"command": len(self.contents["commands"]) - 1}
        self._save()
        for record in entry["records"][self._shown.get(name, 0) :]:
            print(f"{name}: {summary.record_line(record)}", flush=True)
        self._shown[name] = len(entry["records"])
        if entry["reason"]:
            print(f"{name}: {entry['status']}: {entry['reason']}", flush=True)

    def _save(self) -> None:
        contents = self.contents
        contents["correctness"] = verdict = summary.correctness(contents)
        for _, record in summary.records(contents):
            if record["status"] == "timed":
                record["correctness"] = verdict
        contents["targets"] = summary.targets(contents)
        contents["composed_speedups"] = summary.composed_speedups(contents)
        partial = self._path.with_name(f"{self._path.name}.partial")
        with partial.open("w", encoding="utf-8") as file:
            print(json.dumps(contents, indent=1), file=file, flush=True)
            os.fsync(file.fileno())
        partial.replace(self._path)


def _read(path: Path, options: dict[str, Any]) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot resume from {path}: {error}") from error
    if (found := contents.get("format") if isinstance(contents, dict) else None) != FORMAT:
        raise ValueError(f"cannot resume from {path}: its format is {found}, and not {FORMAT}")
    for name, value in options.items():
        if (before := contents["options"][name]) != value:
            raise ValueError(f"cannot resume from {path}: its --{name} was {before}, not {value}")
    return contents
