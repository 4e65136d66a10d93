"""Checks and times the kernels, and whole rounds, on one TPU chip or GPU.

    python experiments/accelerator_benchmark.py --output results.json

Weights are random, in real shapes, so nothing is downloaded. The exit status is 1 if one of
specjax's kernels or models is wrong or fails.
"""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from support import kernel_cases as cases
from support.attention_baselines import baselines
from support.model_configs import LLAMA_1B, LLAMA_8B, llama

import specjax as sj
from specjax_kernels import BACKENDS, blocks

FORMAT = 1
K = 4
NAMES = ("auto", "pallas", *BACKENDS)

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Scale:
    """A `Scale` holds the sizes of a run: the kernels' cases, both models and the prompt length."""

    cases: dict[str, cases.Case]
    timer: cases.Timer
    draft: Record
    target: Record
    context: int


_TINY = {"vocab_size": 300, "num_attention_heads": 2, "num_key_value_heads": 1}
REAL = Scale(cases.CASES, cases.Timer(), draft=LLAMA_1B, target=LLAMA_8B, context=1000)
TINY = Scale(
    cases.TINY_CASES,
    cases.TINY_TIMER,
    draft=llama(1, 32, 64, tied=True, **_TINY),
    target=llama(2, 32, 64, tied=False, **_TINY),
    context=8,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the benchmark and writes its JSON report. Returns 1 if any of our code is at fault."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--output", type=Path, default=Path("accelerator-benchmark.json"))
    add("--only", choices=["kernels", "models"])
    add("--kernels", nargs="+", choices=cases.KERNELS, help="by default, those for this device")
    add("--backend", default="auto", choices=NAMES, metavar="NAME", help="of the models")
    add("--quantize", choices=["int8"], help="of the models, which take 19 GB in bfloat16")
    add("--tiny", action="store_true", help="toy sizes and interpreters, to try this on a CPU")
    options = parser.parse_args(argv)
    if jax.default_backend() == "cpu" and not options.tiny:
        parser.error("JAX finds no TPU or GPU; --tiny runs on a CPU")
    scale = TINY if options.tiny else REAL
    backends = options.kernels or cases.device_backends() or cases.INTERPRETERS

    device, speed = jax.devices()[0], bandwidth(scale.timer, 2**20 if options.tiny else 2**29)
    report: Record = {
        "format": FORMAT,
        "versions": {n: importlib.metadata.version(n) for n in ("specjax", "jax", "jaxlib")},
        "device": {"kind": device.device_kind, "runtime": device.client.platform_version},
        "tiny": options.tiny,
        "bytes_per_second": speed,
        "kernels": [],
        "models": [],
    }

    def save() -> None:  # after each result, so that a run that is cut short leaves what it has
        options.output.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")

    save()
    print(f"{device.device_kind}, jax {jax.__version__}: reads {speed / 1e9:.0f} GB/s")
    if options.only != "models":
        for name, case in scale.cases.items():
            report["kernels"] += compare(name, case, backends, scale.timer)
            save()
    if options.only != "kernels":
        for record in time_models(scale, speed, backend=options.backend, quantize=options.quantize):
            report["models"].append(record)
            save()
    ours = [r for r in report["kernels"] if not r["baseline"]] + report["models"]
    return int(any(record["status"] in ("wrong", "failed") for record in ours))


def bandwidth(timer: cases.Timer, size: int) -> float:
    """Returns the bytes per second at which the device sums an array of `size` bytes."""
    return size / timer.seconds(jnp.sum, [jnp.ones((size // 4096, 1024), jnp.float32)])


def compare(name: str, case: cases.Case, backends: list[str], timer: cases.Timer) -> list[Record]:
    """Checks and times each kernel and baseline on one case, and returns a record of each.

    A speed-up is measured against the fastest baseline.
    """
    calls: dict[str, Callable[[], cases.Call] | str] = {
        backend: case.obstacle(backend) or functools.partial(case.call, backend)
        for backend in (*backends, "xla")
    }
    if isinstance(case, cases.Attention):
        calls |= baselines(case)
    outcomes = {
        who: cases.Outcome("not run", reason=call)
        if isinstance(call, str)
        else cases.measure(case, call, timer)
        for who, call in calls.items()
    }
    times = [o.seconds for who, o in outcomes.items() if who not in backends and o.seconds]
    print(f"\n{case.kernel}: {name}")
    records = []
    for who, outcome in outcomes.items():
        record = {"kernel": case.kernel, "case": name, "shape": dataclasses.asdict(case)}
        record |= {"name": who, "baseline": who not in backends, **dataclasses.asdict(outcome)}
        if who in backends:
            entry = blocks.lookup(case.kernel, who)
            record |= {"sizes": entry.sizes, "tuned": entry.tuned}
        line = f"{outcome.status}: {outcome.reason}"
        if outcome.seconds:
            record["speedup"] = min(times) / outcome.seconds if times else None
            line = f"{outcome.seconds * 1e6:9.1f} us"
            line += f"  {record['speedup']:5.2f}x the best baseline" if times else ""
        print(f"  {who:30}{line}", flush=True)
        records.append(record)
    return records


def time_models(scale: Scale, speed: float, **how: Any) -> Iterator[Record]:
    """Yields the time of a step of each model, and of a speculative round, at batch size 1.

    Each time is set against the roofline: the time that it takes to read the weights and caches
    once per pass at `speed` bytes per second.
    """

    @functools.cache
    def model(role: str) -> sj.Model:
        return sj.random_model(getattr(scale, role), seed=int(role == "draft"), **how)

    print(f"\none row after {scale.context} tokens")
    for name, passes in [
        ("plain decoding, draft", {"draft": 1}),
        ("plain decoding, target", {"target": 1}),
        (f"a round with k = {K}", {"target": 1, "draft": K}),
    ]:
        record: Record = {"name": name, "context": scale.context, "quantize": how["quantize"]}
        try:
            target, *draft = map(model, passes)
            decoder = sj.Decoder(target, draft=draft[0], k=K) if draft else sj.Decoder(target)
            seconds = time_steps(decoder, scale)
        except Exception as error:  # the models do not fit, or a compiler refuses a kernel
            record |= {"status": "failed", "reason": cases.summary(error)}
            line = f"failed: {record['reason']}"
        else:
            read = sum(n * bytes_read(model(role), scale.context) for role, n in passes.items())
            record |= {"status": "timed", "backend": target.backend.name, "seconds": seconds}
            record |= {"bytes": read, "share_of_roofline": read / speed / seconds}
            line = f"{seconds * 1e3:9.2f} ms  {record['share_of_roofline']:.0%} of the roofline"
        print(f"  {name:30}{line}", flush=True)
        yield record


def time_steps(decoder: sj.Decoder, scale: Scale) -> float:
    """Returns the median seconds of one `sj.step`.

    The token budget outlasts the timed steps, and sampling is on so that both kernels run.
    """
    budget = (K + 1) * (scale.timer.runs * scale.timer.samples + 2)
    prompt = [i % decoder.target.card.vocab_size for i in range(scale.context)]
    state = sj.init(decoder, [prompt], jax.random.key(0), max_new_tokens=budget, temperature=1.0)
    step = jax.jit(sj.step, donate_argnums=1)

    def advance() -> sj.RoundInfo:
        nonlocal state
        state, info = step(decoder, state)
        return info

    seconds = scale.timer.median(advance)
    if not state.running.all():
        raise RuntimeError("the row stopped before the last step, so the timing is void")
    return seconds


def bytes_read(model: sj.Model, context: int) -> int:
    """Returns the bytes that one pass of the model reads after `context` tokens.

    That is the filled part of the KV cache, at two bytes a number, and all weights except an untied
    embedding table, of which a pass reads only a few rows.
    """
    config, leaves = model.card.config, jax.tree.leaves(model)
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    table = 0 if config["tie_word_embeddings"] else config["vocab_size"] * width
    weights = sum(x.nbytes for x in leaves) * (1 - table / sum(x.size for x in leaves))
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    return round(weights) + 2 * layers * context * kv_width * 2


if __name__ == "__main__":
    sys.exit(main())
