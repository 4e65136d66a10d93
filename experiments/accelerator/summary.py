"""This module draws the conclusions from a report's contents, and words them."""

import collections
import statistics
from collections.abc import Iterator
from typing import Any

from accelerator.jobs import Record

Contents = dict[str, Any]

ACCEPTANCE = 0.8  # what a composed speed-up assumes of each draft


def records(contents: Contents, prefix: str = "") -> Iterator[tuple[str, Record]]:
    """Yields the records of the jobs whose names begin so, each with its job's name."""
    for name, entry in contents["jobs"].items():
        if name.startswith(prefix):
            yield from ((name, record) for record in entry["records"])


def faults(contents: Contents) -> Iterator[tuple[str, str]]:
    """Yields each job and status that counts against specjax, as peers and trial sizes do not."""
    for name, entry in contents["jobs"].items():
        own = [record["status"] for record in entry["records"] if not record.get("baseline")]
        for status in dict.fromkeys([entry["status"], *own]):
            is_fault = status in ("wrong", "failed", "crashed", "late")
            if is_fault and not name.startswith(("peers/", "tuning/")):
                yield name, status


def correctness(contents: Contents) -> str:
    """Returns "passed", "failed" or "incomplete". A wrong result in any stage fails it."""
    for name, status in faults(contents):
        if status == "wrong" or (name.startswith("correctness/") and status != "late"):
            return "failed"
    return "passed" if _is_done(contents, "correctness/") else "incomplete"


def composed_speedups(contents: Contents) -> dict[str, float]:
    """Returns, by job, the speed-up that its round would give if drafts were `ACCEPTANCE` good.

    Random weights give true times for a round of a fixed width, and no true acceptance.
    """

    def setting(name: str, record: Record) -> tuple[Any, ...]:
        keys = ("role", "batch", "top_p", "quantize", "capture")
        return _device(contents, name), *(record[key] for key in keys)

    loops = [pair for pair in records(contents, "models/") if pair[1]["status"] == "timed"]
    plain = {setting(name, r): r["seconds"] for name, r in loops if r["k"] == 0}
    return {
        name: sum(ACCEPTANCE**i for i in range(r["k"] + 1)) * alone / r["seconds"]
        for name, r in loops
        if r["k"] and (alone := plain.get(setting(name, r)))
    }


def targets(contents: Contents) -> list[Record]:
    """Returns each target for a GPU, with the figure that was found and a verdict."""
    plain, drafted = (_timed(contents, f"models/{name}") for name in ("plain", "drafted"))
    found = {
        "plain decoding, share of the roofline": (0.8, plain.get("share_of_roofline")),
        "plain decoding, speed over the torch peer": (1.0, _against_peer(contents)),
        "a round with four drafts, share of the roofline": (0.7, drafted.get("share_of_roofline")),
        "attention, speed over the best baseline": (1.2, _against_baselines(contents, "attention")),
        "sampling, speed over the best baseline": (1.5, _against_baselines(contents, "residual")),
    }

    def verdict(goal: float, value: float | None) -> str:
        if value is None:
            return "not measured"
        if (checks := correctness(contents)) == "failed" or contents["rehearsal"]:
            return "void" if checks == "failed" else "rehearsal"
        return ("met" if value >= goal else "missed") + (
            "" if checks == "passed" else ", unchecked"
        )

    return [
        {"target": name, "goal": goal, "found": value, "verdict": verdict(goal, value)}
        for name, (goal, value) in found.items()
    ]


def text(contents: Contents) -> str:
    """Returns the closing lines: what went wrong, what is left to do, and the targets."""
    lines = [f"FAULT in {name}: {status}" for name, status in faults(contents)]
    if composed := contents["composed_speedups"]:
        lines.append(f"Composed speed-ups, from round times and an acceptance of {ACCEPTANCE}:")
        lines += [f"  {name:48}{value:6.2f}" for name, value in composed.items()]
    left = collections.Counter(
        name.partition("/")[0]
        for name, entry in contents["jobs"].items()
        if entry["status"] in ("pending", "running", "cut")
    )
    if left:
        lines.append(f"Jobs left for --resume: {', '.join(f'{n} in {s}' for s, n in left.items())}")
    if contents["rehearsal"]:
        lines.append("This is a rehearsal at toy sizes: its times say nothing about a device.")
    lines += [f"Correctness: {contents['correctness']}", f"{'Target':50}  Goal Found"]
    for row in contents["targets"]:
        found = "" if row["found"] is None else f"{row['found']:.2f}"
        lines.append(f"{row['target']:50}{row['goal']:6.2f}{found:>6}  {row['verdict']}")
    return "\n".join(lines)


def machine_line(machine: Record) -> str:
    """Returns the device and its measured rates in one line."""
    parts = [f"{machine['kind']}, jax {machine['versions']['jax']}"]
    parts += [f"{machine['bytes_per_second'] / 1e9:.0f} GB/s"]
    parts += [f"{machine['flops_per_second'] / 1e12:.3g} TFLOP/s"]
    for name in "launch", "sync":
        if (seconds := machine.get(f"{name}_seconds")) is not None:
            parts.append(f"{seconds * 1e6:.1f} us a {name}")
    return ", ".join(parts)


def record_line(record: Record) -> str:
    """Returns a record's name, status and main figures in one line."""
    parts = [f"{record['name']}: {record['status']}"]
    if seconds := record.get("seconds"):
        parts.append(f"{seconds * 1e3:.2f} ms" if seconds > 1e-3 else f"{seconds * 1e6:.1f} us")
    forms = {"share_of_roofline": "{:.0%} of the roofline", "speedup": "{:.2f}x", "reason": "{}"}
    parts += [form.format(record[key]) for key, form in forms.items() if record.get(key)]
    return ", ".join(parts)


def _against_peer(contents: Contents) -> float | None:
    """Returns our speed over the fastest torch model's, if a compiled one ran on the same card."""
    if not (plain := _timed(contents, "models/plain")) or plain["quantize"]:
        return None
    peers = {
        name: record["seconds"]
        for name, record in records(contents, "peers/torch-")
        if record["status"] == "timed"
        and _device(contents, name) == _device(contents, "models/plain")
    }
    return min(peers.values()) / plain["seconds"] if peers.keys() - {"peers/torch-eager"} else None


def _against_baselines(contents: Contents, kernel: str) -> float | None:
    """Returns the geometric mean of a kernel's speed-ups over all its cases.

    The back end is the one that the models ran on, or else the best.
    """
    found = collections.defaultdict(list)
    for _, record in records(contents, f"kernels/{kernel}-"):
        if not record["baseline"]:
            found[record["name"]].append(record.get("speedup"))
    means = {name: statistics.geometric_mean(each) for name, each in found.items() if all(each)}
    if not _is_done(contents, f"kernels/{kernel}-"):
        return None
    used = _timed(contents, "models/plain").get("backend")
    return means.get(used) if used in found else max(means.values(), default=None)


def _timed(contents: Contents, name: str) -> Record:
    """Returns a job's first timed record, or an empty one."""
    found = contents["jobs"].get(name, {}).get("records", ())
    return next((record for record in found if record["status"] == "timed"), {})


def _is_done(contents: Contents, prefix: str) -> bool:
    return {e["status"] for n, e in contents["jobs"].items() if n.startswith(prefix)} == {"done"}


def _device(contents: Contents, name: str) -> str:
    return contents["commands"][contents["jobs"][name]["command"]]["machine"]["kind"]
