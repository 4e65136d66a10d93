"""These jobs time the kernels against their baselines, one case in each."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from support import kernel_cases as cases
from support.attention_baselines import baselines

from accelerator.jobs import Record, Setup, Turn
from specjax_kernels import blocks


def compare(setup: Setup, turn: Turn, *, index: int) -> Iterator[Record]:
    """Yields a record of each baseline and then of each kernel, timed only if it is right.

    A speed-up is measured against the fastest baseline.
    """
    name, case = list((cases.TINY_CASES if setup.tiny else cases.CASES).items())[index]
    calls: dict[str, Callable[[], cases.Call] | str] = {}
    if isinstance(case, cases.Attention):
        calls |= baselines(case)
    for backend in "xla", *setup.kernels:
        calls[backend] = case.obstacle(backend) or functools.partial(case.call, backend)
    timer = cases.TINY_TIMER if setup.tiny else cases.Timer()
    trials = {
        who: functools.partial(cases.Outcome, "not run", reason=call)
        if isinstance(call, str)
        else cases.trial(case, call, timer)
        for who, call in calls.items()
    }
    turn()

    times = []
    for who, finish in trials.items():
        outcome, is_ours = finish(), who in setup.kernels
        record = {"name": who, "baseline": not is_ours, **dataclasses.asdict(outcome)}
        record |= {"kernel": case.kernel, "case": name, "shape": dataclasses.asdict(case)}
        if is_ours:
            entry = blocks.lookup(case.kernel, who)
            record |= {"sizes": entry.sizes, "tuned": entry.tuned}
            record["speedup"] = min(times) / outcome.seconds if times and outcome.seconds else None
        elif outcome.seconds:
            times.append(outcome.seconds)
        yield record
