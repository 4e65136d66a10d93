"""The reference workload's prompts, and the timing that the benchmarks share."""

import dataclasses
import importlib.metadata
import json
import platform
import random
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

import specjax as sj

NEW_TOKENS = 64
MAX_PROMPT_TOKENS = 100
SHORT_GROUPS = ("chat", "translation", "qa", "math_reasoning")
LONG_GROUPS = ("summarization", "rag")
PAUSE = 0.05  # seconds, in which the threads of the engine that ran last stop spinning

Groups = dict[str, list[list[int]]]
Method = Callable[[list[int], int], Any]  # a prompt and a budget -> new tokens, or a result

_COMPILED = "/jax/core/compile/backend_compile_duration"
_events: set[str] = set()
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: _events.add(name))


@dataclasses.dataclass
class Run:
    output: Any
    seconds: float


def first_turns(path: Path) -> list[tuple[str, str]]:
    """Each question's category and text."""
    with path.open(encoding="utf-8-sig") as lines:
        records = map(json.loads, filter(str.strip, lines))
        return [(record["category"], record["turns"][0]) for record in records]


def short_prompts(path: Path, target: sj.Model) -> Groups:
    groups: Groups = {group: [] for group in SHORT_GROUPS}
    for category, text in first_turns(path):
        if category not in LONG_GROUPS and len(ids := _encode(text, target)) < MAX_PROMPT_TOKENS:
            groups.get(category, groups["chat"]).append(ids)
    return groups


def long_prompts(path: Path, target: sj.Model) -> Groups:
    turns = first_turns(path)
    return {g: [_encode(text, target) for kind, text in turns if kind == g] for g in LONG_GROUPS}


def sample(groups: Groups, each: int, besides: Sequence[list[int]] = ()) -> list[list[int]]:
    """A seeded sample, with one prompt from each group in turn."""
    rng = random.Random(0)
    samples = [rng.sample([p for p in g if p not in besides], each) for g in groups.values()]
    return [prompt for turn in zip(*samples, strict=True) for prompt in turn]


def choose_prompts(path: Path, target: sj.Model, per_group: int) -> list[list[int]]:
    """Those of the reference workload."""
    return sample(short_prompts(path, target), per_group)


def measure(
    methods: dict[str, Method], prompts: list[list[int]], budget: int = NEW_TOKENS
) -> dict[str, list[Run]]:
    """Warms every method up, and then runs them in turn on each prompt, in a rotating order."""
    names = list(methods)
    for name in names:
        methods[name](prompts[0][:MAX_PROMPT_TOKENS], 2)
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for i, prompt in enumerate(prompts):
        for name in names[i % len(names) :] + names[: i % len(names)]:
            runs[name].append(_timed(methods[name], prompt, budget))
            print(f"prompt {i + 1}: {name}: {speed(runs[name][-1:]):.2f} tokens/s", file=sys.stderr)
    return runs


def speed(runs: list[Run]) -> float:
    tokens = sum(len(getattr(run.output, "tokens", run.output)) for run in runs)
    return tokens / sum(run.seconds for run in runs)


def describe_machine(target: sj.Model, *packages: str) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    cpu = found[1] if found else platform.processor()
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", *packages)]
    return ", ".join([cpu, f"{target.backend.threads} cores", target.backend.name, *versions])


def _encode(text: str, target: sj.Model) -> list[int]:
    return target.card.tokenizer.encode_chat([{"role": "user", "content": text}])


def _timed(method: Method, prompt: list[int], budget: int) -> Run:
    """A run that compiled, for a size of cache that it had not met, is repeated."""
    time.sleep(PAUSE)
    _events.clear()
    began = time.perf_counter()
    run = Run(method(prompt, budget), time.perf_counter() - began)
    return _timed(method, prompt, budget) if _COMPILED in _events else run
