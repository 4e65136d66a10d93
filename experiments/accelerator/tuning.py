"""These jobs try the block sizes of `tune_kernels.py` on three shapes, and the best are kept."""

import collections
import functools
import statistics
from collections.abc import Iterator
from pathlib import Path

import tune_kernels as tuner
from support import kernel_cases as cases

from accelerator import summary
from accelerator.jobs import Record, Setup, Turn
from specjax_kernels import blocks, obstacle

SHAPES = {
    "attention": (
        cases.Attention(context=1000),
        cases.Attention(context=1000, width=1, dim=64),
        cases.Attention(batch=8, ragged=True),
    ),
    "residual": (cases.Residual(), cases.Residual(batch=8), cases.Residual(batch=64)),
}


def try_sizes(
    setup: Setup, turn: Turn, *, kernel: str, backend: str, part: int, parts: int
) -> Iterator[Record]:
    """Yields the geometric mean time of every `parts`th candidate, or why it does not count."""
    if reason := obstacle(backend):
        yield {"name": backend, "status": "not run", "reason": reason}
        return
    present, timer = blocks.lookup(kernel, backend), cases.Timer()
    candidates, shapes = [present.sizes, *tuner.candidates(present)], SHAPES[kernel]
    untimed = (
        [tuner.LARGEST] if kernel == "attention" and not tuner.LARGEST.obstacle(backend) else []
    )
    if setup.tiny:
        candidates, timer, untimed = candidates[:2], cases.TINY_TIMER, []
        shapes = [case for case in cases.TINY_CASES.values() if case.kernel == kernel]

    trials = []
    for sizes in candidates[part::parts]:
        with blocks.using(kernel, sizes):
            timers = [
                *((case, timer) for case in shapes),
                *((c, cases.TINY_TIMER) for c in untimed),
            ]
            own = [cases.trial(c, functools.partial(c.call, backend), t) for c, t in timers]
        trials.append((sizes, own))
    turn()

    for sizes, own in trials:
        record = {"name": str(sizes), "kernel": kernel, "backend": present.backend, "sizes": sizes}
        record["is_present"], outcomes = sizes == present.sizes, [finish() for finish in own]
        if bad := next((each for each in outcomes if each.seconds is None), None):
            yield record | {"status": bad.status, "reason": bad.reason}
        else:
            times = [each.seconds for each in outcomes[: len(shapes)]]
            mean = statistics.geometric_mean(times)
            yield record | {"status": "timed", "seconds": mean, "by_shape": times}


def write_table(contents: summary.Contents, path: Path) -> None:
    """Writes the package's table with the winners added. They must have met the present sizes."""
    tried = collections.defaultdict(list)
    for name, record in summary.records(contents, "tuning/"):
        machine = contents["commands"][contents["jobs"][name]["command"]]["machine"]
        if "sizes" in record:
            key = (record["kernel"], record["backend"], machine["kind"], machine["versions"]["jax"])
            tried[key].append(record)
    for (*key, version), records in tried.items():
        timed = [record for record in records if record["status"] == "timed"]
        if timed and any(record["is_present"] for record in records):
            best = min(timed, key=lambda r: r["seconds"] * (1 - tuner.MARGIN * r["is_present"]))
            note = "a rehearsal" if contents["rehearsal"] else f"jax {version}"
            blocks.record(blocks.Entry(*key, best["sizes"], note), path)
