"""A figure or table: measured into a CSV file, and drawn from that file alone."""

import argparse
import csv
import dataclasses
import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import drawing
from lab import FULL, QUICK, Lab
from matplotlib.figure import Figure

import specjax as sj

FORMAT_VERSION = 1

Rows = list[dict[str, Any]]
Measured = tuple[Rows, str]  # and the caption, which says how they were measured


@dataclasses.dataclass(frozen=True)
class Exhibit:
    name: str
    title: str
    measure: Callable[[Lab], Measured]
    draw: Callable[[Rows], Figure]

    def record(self, lab: Lab, folder: Path) -> None:
        """The JSON file comes last, and so marks the CSV file as whole."""
        rows, caption = self.measure(lab)
        folder.mkdir(parents=True, exist_ok=True)
        (note := folder / f"{self.name}.json").unlink(missing_ok=True)
        with (folder / f"{self.name}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
        record = {"format_version": FORMAT_VERSION, "mode": lab.mode.name, "caption": caption}
        note.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")

    def noted(self, folder: Path) -> dict[str, Any] | None:
        if not (note := folder / f"{self.name}.json").exists():
            return None
        record = json.loads(note.read_bytes())
        if record.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"{note} is not of format version {FORMAT_VERSION}")
        return record

    def rows(self, folder: Path) -> Rows:
        with (folder / f"{self.name}.csv").open(encoding="utf-8-sig", newline="") as file:
            return [
                {name: _value(cell) for name, cell in row.items()} for row in csv.DictReader(file)
            ]

    def plot(self, folder: Path) -> None:
        if not (noted := self.noted(folder)):
            raise ValueError(f"{folder} has no data for {self.name}; run without --replot first")
        with drawing.style():
            figure = self.draw(self.rows(folder))
            drawing.save(figure, self.title, noted["caption"], folder / self.name)


def main(summary: str, exhibits: Sequence[Exhibit], argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=summary.splitlines()[0])
    add, modes = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    modes("--quick", dest="mode", action="store_const", const=QUICK, help="(the default)")
    modes("--full", dest="mode", action="store_const", const=FULL, help="larger models, more text")
    add(
        "--out",
        type=_local_folder,
        default=Path("figures"),
        metavar="FOLDER",
        help="(default figures)",
    )
    add(
        "--only",
        nargs="+",
        choices=[each.name for each in exhibits],
        metavar="NAME",
        help="%(choices)s",
    )
    add("--replot", action="store_true", help="draw from the CSV files, and measure nothing")
    add("--resume", action="store_true", help="measure only what this mode has not yet")
    add("--spec-bench", type=Path, metavar="FILE", help="its question.jsonl")
    add("--humaneval", type=Path, metavar="FILE", help="HumanEval.jsonl")
    a = parser.parse_args(argv)
    lab = Lab(a.mode or QUICK, a.spec_bench, a.humaneval)
    try:
        for task in "translation", "summaries", "code":  # a bad file should cost no waiting
            lab.questions("chat", task)
        for each in exhibits:
            if a.only and each.name not in a.only:
                continue
            began = time.perf_counter()
            is_kept = a.resume and (each.noted(a.out) or {}).get("mode") == lab.mode.name
            if not (a.replot or is_kept):
                each.record(lab, a.out)
            each.plot(a.out)
            print(f"{a.out / each.name}.png ({time.perf_counter() - began:.0f} s)", flush=True)
    except (ValueError, OSError, sj.CheckpointError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith((*"=+-@'",)) else value
    return f"{value:.6g}" if isinstance(value, float) else value


def _value(cell: str) -> Any:
    try:
        return float(cell) if cell else None
    except ValueError:
        return cell.removeprefix("'")


def _local_folder(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is a URL; give a local folder")
    return Path(text)
