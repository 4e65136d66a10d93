"""Checks and times specjax on one GPU or TPU chip, against the roofline and against its peers.

    python experiments/accelerator_benchmark.py --output results.json

It runs from a plain checkout and downloads nothing. The exit status is 1 if one of specjax's
kernels or models is wrong or fails. docs/accelerators.md describes the stages and the file.
"""

import argparse
import dataclasses
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from accelerator import checkout, plan, summary, tuning
from accelerator.jobs import Setup
from accelerator.report import Report
from accelerator.runner import Runner
from support import kernel_cases as cases

from specjax_kernels import BACKENDS


def parse(argv: Sequence[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    """Returns the parser, for its errors, and the options."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, names = parser.add_argument, ("auto", "pallas", *BACKENDS)
    add("--output", type=Path, default=Path("accelerator-benchmark.json"))
    add("--only", nargs="+", metavar="NAME", help=f"{', '.join(plan.STAGES)}, or a job's pattern")
    add("--minutes", type=float, default=math.inf, help="end by then, and leave the rest to do")
    add("--resume", nargs="?", const=True, type=Path, metavar="FILE", help="by default, --output")
    add("--again", action="store_true", help="with --resume, repeat the jobs that --only names")
    add("--parallel", type=int, metavar="N", help="the most jobs that compile at once")
    add("--work", type=Path, help="a folder for compiled programs")
    add("--kernels", nargs="+", choices=cases.KERNELS, help="by default, those for this device")
    add("--backend", default="auto", choices=names, metavar="NAME", help="of the models")
    add("--quantize", choices=["int8"], help="of the models, which take 19 GB in bfloat16")
    add("--tiny", action="store_true", help="toy sizes and interpreters, to rehearse on a CPU")
    options = parser.parse_args(argv)
    if not options.minutes > 0 or (options.parallel is not None and options.parallel < 1):
        parser.error("--minutes and --parallel must be positive")
    if options.again and not (options.resume and options.only):
        parser.error("--again needs --resume and --only")
    if options.resume is True:
        options.resume = options.output
    return parser, options


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the jobs that are asked for and not yet done. Returns 1 if our code is at fault."""
    began, (parser, options) = time.monotonic(), parse(argv)
    files = options.output.absolute().with_name(f"{options.output.stem}-files")
    work = options.work or Path(tempfile.gettempdir(), f"specjax-accelerator-{os.getuid()}")
    chosen = {name: getattr(options, name) for name in ("tiny", "kernels", "backend", "quantize")}
    setup = Setup(**chosen, files=str(files), work=str(work.absolute()))
    try:
        report = Report(options.output, chosen, earlier=options.resume)
        files.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    runner = Runner(files / "log.txt", end=began + 60 * options.minutes)
    found = runner.result_of(plan.MACHINE, setup)
    machine = {key: value for record in found["records"] for key, value in record.items()}
    if machine.get("platform") == "cpu" and not options.tiny:
        parser.error("JAX finds no TPU or GPU; --tiny runs on a CPU")
    if "bytes_per_second" not in machine:
        parser.exit(1, f"the device could not be measured: {found['reason']}\n")
    setup = dataclasses.replace(setup, machine=machine, kernels=setup.kernels or machine["kernels"])
    jobs = plan.jobs(setup)
    try:
        wanted = plan.select(jobs, options.only)
    except ValueError as error:
        parser.error(str(error))

    arguments = sys.argv[1:] if argv is None else list(argv)
    command = {"arguments": arguments, "source": checkout.digest(), "machine": machine}
    report.begin(command, [job.name for job in jobs])
    print(summary.machine_line(machine), flush=True)
    due = [job for job in wanted if options.again or not report.has_ended(job.name)]
    try:
        for wave in plan.waves(due, options.parallel or plan.parallel_jobs(machine)):
            runner.run(wave, setup, report.update)
    except KeyboardInterrupt:
        return 130
    finally:
        tuning.write_table(report.contents, files / "blocks.json")
        print(f"\n{summary.text(report.contents)}\nThe results are in {options.output}.")
    return int(any(summary.faults(report.contents)))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are stopped too
    sys.exit(main())
