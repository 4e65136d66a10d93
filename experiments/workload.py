"""The reference workload's prompts, and the timing that the benchmarks share."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import specjax as sj

NEW_TOKENS = 64
MAX_PROMPT_TOKENS = 100
SHORT_GROUPS = ("chat", "translation", "qa", "math_reasoning")
LONG_GROUPS = ("summarization", "rag")

Method = Callable[[list[int], int], Any]  # a prompt and a budget -> new tokens, or a result


@dataclasses.dataclass
class Run:
    output: Any
    seconds: float


def first_turns(path: Path) -> list[tuple[str, str]]:
    """Each question's category and text."""
    with path.open(encoding="utf-8-sig") as lines:
        records = map(json.loads, filter(str.strip, lines))
        return [(record["category"], record["turns"][0]) for record in records]


def short_prompts(path: Path, target: sj.Model) -> dict[str, list[list[int]]]:
    groups: dict[str, list[list[int]]] = {group: [] for group in SHORT_GROUPS}
    for category, text in first_turns(path):
        ids = target.card.tokenizer.encode_chat([{"role": "user", "content": text}])
        if category not in LONG_GROUPS and len(ids) < MAX_PROMPT_TOKENS:
            groups.get(category, groups["chat"]).append(ids)
    return groups


def choose_prompts(path: Path, target: sj.Model, per_group: int) -> list[list[int]]:
    """A seeded sample of short first turns, one from each group in turn."""
    rng = random.Random(0)
    samples = [rng.sample(group, per_group) for group in short_prompts(path, target).values()]
    return [prompt for turn in zip(*samples, strict=True) for prompt in turn]


def measure(
    methods: dict[str, Method], prompts: list[list[int]], budget: int = NEW_TOKENS
) -> dict[str, list[Run]]:
    """Warms every method up, and then runs them in turn on each prompt, in a rotating order."""
    names = list(methods)
    for name in names:
        methods[name](prompts[0], 2)
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for i, prompt in enumerate(prompts):
        for name in names[i % len(names) :] + names[: i % len(names)]:
            began = time.perf_counter()
            runs[name].append(Run(methods[name](prompt, budget), time.perf_counter() - began))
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
    return ", ".join([cpu, f"{os.cpu_count()} cores", target.backend.name, *versions])
