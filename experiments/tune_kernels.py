"""Finds the fastest block sizes on this TPU or GPU, and writes them to the package's table.

    python experiments/tune_kernels.py

A candidate counts only if it compiles and matches the reference on every case. The one with the
least geometric mean of the times wins.
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
from support import kernel_cases as cases

from specjax_kernels import blocks, obstacle

Sizes = dict[str, int]

CHOICES = {
    ("attention", "pallas-tpu"): {"lines": (128, 256), "slots": (256, 512, 1024, 2048)},
    ("attention", "pallas-triton"): {
        "block_bytes": (8192, 16_384, 32_768),
        "stages": (2, 3),
        "programs": (128, 256, 512),
    },
    ("attention", "pallas-mosaic-gpu"): {
        "block_bytes": (8192, 16_384, 32_768),
        "stages": (2, 3),
        "programs": (128, 256, 512),
    },
    ("residual", "pallas-tpu"): {"rows": (8, 16), "tile": (2048, 4096, 8192, 16_384)},
    ("residual", "pallas-triton"): {"tile": (1024, 2048, 4096), "warps": (4, 8)},
    ("residual", "pallas-mosaic-gpu"): {"tile": (512, 1024, 2048, 4096)},
}
# This case needs the most on-chip memory, so every candidate must run it correctly. It is too rare
# for its time to count.
LARGEST = cases.Attention(width=256, context=3800, heads=8, kv_heads=2, dim=256, dtype="float32")
MARGIN = 0.02  # a candidate must beat the present sizes by this share, which noise does not


def main(argv: Sequence[str] | None = None) -> int:
    """Tunes each kernel on each back end. Returns 1 if some kernel had no correct candidate."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--only", choices=["attention", "residual"])
    add("--kernels", nargs="+", choices=cases.KERNELS, help="by default, those for this device")
    add("--table", type=Path, default=blocks.TABLE, help="the file to write")
    add("--tiny", action="store_true", help="toy sizes and interpreters, to try this on a CPU")
    options = parser.parse_args(argv)
    backends = options.kernels or cases.device_backends() or cases.INTERPRETERS
    if jax.default_backend() == "cpu" and not options.tiny:
        parser.error("JAX finds no TPU or GPU; --tiny runs on a CPU")
    trial = options.tiny or any(backend in cases.INTERPRETERS for backend in backends)
    if trial and options.table.resolve() == blocks.TABLE.resolve():
        parser.error("toy sizes and interpreters say nothing about speed: name another --table")

    status = 0
    for kernel, backend in itertools.product(["attention", "residual"], backends):
        if options.only not in (None, kernel):
            continue
        print(f"{kernel}, {backend}")
        if reason := obstacle(backend):
            print(f"  not run: {reason}")
        elif entry := tune(kernel, backend, options.tiny):
            blocks.record(entry, options.table)
            print(f"  wrote {entry.sizes} for {entry.device} to {options.table}")
        else:
            print("  no candidate served every case, so the table is as it was")
            status = 1
    return status


def candidates(present: blocks.Entry) -> list[Sizes]:
    """Returns the sizes to try in place of an entry's own."""
    choices = CHOICES[present.kernel, present.backend]
    grid = [dict(zip(choices, c, strict=True)) for c in itertools.product(*choices.values())]
    return [sizes for changes in grid if (sizes := present.sizes | changes) != present.sizes]


def tune(kernel: str, backend: str, tiny: bool) -> blocks.Entry | None:
    """Returns the table entry with the fastest sizes on this device, or None if none is correct."""
    present = blocks.lookup(kernel, backend)
    others = candidates(present)
    scored = [
        (seconds * (1 - MARGIN if sizes is present.sizes else 1), sizes)
        for sizes in [present.sizes, *(others[:1] if tiny else others)]
        if (seconds := score(kernel, backend, sizes, tiny)) is not None
    ]
    if not scored:
        return None
    _, best = min(scored, key=lambda pair: pair[0])
    device = jax.devices()[0].device_kind
    return dataclasses.replace(present, device=device, sizes=best, tuned=f"jax {jax.__version__}")


def score(kernel: str, backend: str, sizes: Sizes, tiny: bool) -> float | None:
    """Returns the geometric mean of the cases' times, or None if any case is wrong or fails."""
    timer, times = cases.TINY_TIMER if tiny else cases.Timer(), []
    for case in cases.TINY_CASES.values() if tiny else (LARGEST, *cases.CASES.values()):
        if case.kernel != kernel or case.obstacle(backend):
            continue
        with blocks.using(kernel, sizes):
            outcome = cases.measure(case, functools.partial(case.call, backend), timer)
        if outcome.seconds is None:
            print(f"  {sizes}: {outcome.status} on {case}: {outcome.reason}", flush=True)
            return None
        if case is not LARGEST:
            times.append(outcome.seconds)
    mean = statistics.geometric_mean(times)
    print(f"  {sizes}: {mean * 1e6:.1f} us", flush=True)
    return mean


if __name__ == "__main__":
    sys.exit(main())
