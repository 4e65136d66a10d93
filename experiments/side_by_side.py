"""Times specjax, llama.cpp and transformers in turn, on one checkpoint, prompts and thread count.

    pip install ".[benchmark]"  # which compiles llama.cpp for this CPU
    python experiments/side_by_side.py question.jsonl

The file is Spec-Bench's data/spec_bench/question.jsonl (github.com/hemingkx/Spec-Bench).
Every engine gets a thread for each core that the process may use, so choose them with `taskset`.
docs/speed.md describes the method.
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from support import engines, workload
from support.engines import llama_cpp_engine, specjax_engine, transformers_engine
from support.engines.llama_cpp_engine import LoopOptions
from support.workload import NEW_TOKENS, Method, TimedRun, measure, speed

PLAIN, DEFAULT, USELESS = "specjax, plain", "specjax, int8 draft", "specjax, useless draft"
PARTS = ("start-up", "short", "prefill", "rounds", "long")
PREFILL, FAR, K, ROUNDS = 512, 4000, 4, 4

LOOKUPS = [
    LoopOptions(k=3, lookup=2),
    LoopOptions(k=7, lookup=3),
    LoopOptions("Q8_0", 5, 0.4, lookup=3),
]
DRAFTS = [
    *(LoopOptions("Q8_0", k) for k in (2, 3, 4, 5)),
    *(
        LoopOptions("Q8_0", k, threshold)
        for k, threshold in [(3, 0.3), (5, 0.4), (7, 0.3), (7, 0.5)]
    ),
    *(LoopOptions(precision, 3) for precision in ("BF16", "Q4_0")),
    LoopOptions("Q4_0", 7, 0.4),
]

Methods = dict[str, Method]
Figures = dict[str, list[float]]  # by name, one for each repeat


def spread(values: list[float], digits: int = 2) -> str:
    """Returns the values as "median (minimum to maximum)"."""
    figures = (statistics.median(values), min(values), max(values))
    return "{} ({} to {})".format(*(f"{figure:.{digits}f}" for figure in figures))


def table(*rows: list[str]) -> None:
    """Prints a Markdown table, whose first row is the header."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    print("", lines[0], "|---" * len(rows[0]) + "|", *lines[1:], "", sep="\n", flush=True)


def sweep(
    methods: Methods, prompts: list[list[int]], keep: int = 1, budget: int = NEW_TOKENS
) -> Methods:
    """Times the methods on the prompts, prints their speeds, and returns the `keep` fastest."""
    speeds = {name: speed(runs) for name, runs in measure(methods, prompts, budget).items()}
    ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
    table(["Sweep", "Tokens/s"], *([name, f"{speeds[name]:.3g}"] for name in ranked))
    return {name: methods[name] for name in ranked[:keep]}


class Comparison:
    """A `Comparison` holds the three engines, and has a method for each part of the benchmark."""

    def __init__(self, a: argparse.Namespace) -> None:
        self.a, self.ours = a, specjax_engine.Engine(a.target, a.draft)
        self.threads = self.ours.target.backend.threads
        self.theirs = transformers_engine.Engine(a.target, a.draft, self.threads)
        self.llama = llama_cpp_engine.Engine(*self.theirs.models["bfloat16"], self.threads)
        self.long_groups = workload.long_prompts(a.questions, self.ours.target)
        self.article = [token for prompt in self.long_groups["summarization"] for token in prompt]
        packages = ("llama-cpp-python", "torch", "transformers")
        print(workload.describe_machine(self.ours.target, *packages), self.llama.features, sep="\n")

    def short(self) -> None:
        """Times whole answers to short prompts, with the other engines tuned on other prompts."""
        groups = workload.short_prompts(self.a.questions, self.ours.target)
        timed = workload.sample(groups, self.a.per_group)
        tuning = workload.sample(groups, 1, besides=timed)
        useless = {"draft": self.ours.draft, "draft_processors": [specjax_engine.Garbled()]}
        methods = self._ours() | {USELESS: functools.partial(self.ours.generate, **useless)}
        methods |= self._best_of_llama(DRAFTS + LOOKUPS, tuning, keep=2)
        sweep(self.theirs.plain(), tuning[:1])
        finalists = sweep(self.theirs.assisted(*transformers_engine.DTYPES), tuning[:1], keep=2)
        self._report(methods | sweep(finalists, tuning[1:]), timed)

    def long(self) -> None:
        """Times whole answers to long prompts, with the other engines tuned on another prompt."""
        timed = workload.sample(self.long_groups, max(1, self.a.per_group // 2))
        tuning = workload.sample(self.long_groups, 1, besides=timed)[:1]
        settings = [LoopOptions("Q8_0", 3), LoopOptions("Q8_0", 7, 0.4), *LOOKUPS]
        methods = self._ours() | self._best_of_llama(settings, tuning)
        # Prefill takes most of the time here, so it chooses transformers' precision.
        (prefill,) = sweep(self.theirs.plain(), [tuning[0][:PREFILL]], budget=1).values()
        self._report(methods | sweep(self.theirs.assisted(prefill.args[0]), tuning), timed)

    def prefill(self) -> None:
        """Times how fast specjax and llama.cpp read a prompt."""
        methods = {PLAIN: self.ours.generate} | self._of_llama([LoopOptions()], [False, True])
        repeats = [measure(methods, [self.article[:PREFILL]], 1) for _ in range(self.a.repeats)]
        rates = {name: [PREFILL / runs[name][0].seconds for runs in repeats] for name in methods}
        self._compare(f"Prompt tokens/s, of {PREFILL}", rates)

    def rounds(self) -> None:
        """Times single rounds: sampled against greedy, and both engines after a long text."""
        count = 1 + self.a.repeats * ROUNDS
        near, far = self.article[:64], self.article[:FAR]
        sampling = {"temperature": 0.8, "top_p": 0.95}
        decodings = {
            "specjax, temperature 0.8, top-p 0.95": self.ours.rounds(near, K, count, **sampling),
            "specjax, greedy": self.ours.rounds(near, K, count),
        }
        self._compare(f"ms a round, k = {K}", self._time_rounds(decodings))
        decodings = {"specjax": self.ours.rounds(far, K, count)}
        for setting in (LoopOptions("Q8_0", K, flash_attention=flash) for flash in (False, True)):
            decodings[str(setting)] = self.llama.rounds(setting, far, 2 * count * (K + 1))
        self._compare(f"ms a round after {FAR} tokens", self._time_rounds(decodings))

    def _ours(self) -> Methods:
        drafting = functools.partial(self.ours.generate, draft=self.ours.draft)
        return {PLAIN: self.ours.generate, DEFAULT: drafting}

    def _of_llama(self, settings: list[LoopOptions], flash: list[bool]) -> Methods:
        """Returns a method of llama.cpp for each setting with each choice of flash attention."""
        pairs = itertools.product(settings, flash)
        settings = [dataclasses.replace(each, flash_attention=on) for each, on in pairs]
        return {str(each): functools.partial(self.llama.generate, each) for each in settings}

    def _best_of_llama(
        self, settings: list[LoopOptions], prompts: list[list[int]], keep: int = 1
    ) -> Methods:
        """Returns llama.cpp's fastest plain method and its `keep` fastest speculative ones.

        Flash attention is on or off for each kind, whichever is faster.
        """
        plain = sweep(self._of_llama([LoopOptions()], [False, True]), prompts[:2])
        (best,) = sweep(self._of_llama([LoopOptions("Q8_0", 3)], [False, True]), prompts).values()
        return plain | sweep(
            self._of_llama(settings, [best.args[0].flash_attention]), prompts, keep
        )

    def _time_rounds(self, decodings: dict[str, Iterator[object]]) -> Figures:
        """Returns each decoding's milliseconds per round in each repeat. They take turns."""
        times: Figures = {name: [] for name in decodings}
        for decoding in decodings.values():
            next(decoding)  # the prefill, and compilation
        for _, name in itertools.product(range(self.a.repeats), decodings):
            time.sleep(workload.PAUSE)
            began = time.perf_counter()
            for _ in range(ROUNDS):
                next(decodings[name])
            times[name].append((time.perf_counter() - began) / ROUNDS * 1000)
        return times

    def _compare(self, unit: str, figures: Figures) -> None:
        """Prints each method's figures, and the first method's as a multiple of them."""
        first = next(iter(figures))
        rows = ([n, spread(figures[n], 0), _ratio(figures, first, n)] for n in figures)
        table(["Method", unit, "The first against it"], *rows)

    def _report(self, methods: Methods, prompts: list[list[int]]) -> None:
        """Times the methods, and prints their speeds and their shares of the memory bandwidth."""
        repeats: list[dict[str, list[TimedRun]]] = []
        bandwidths = [engines.bandwidth(self.threads)]
        for _ in range(self.a.repeats):
            repeats.append(measure(methods, prompts))
            bandwidths.append(engines.bandwidth(self.threads))
        speeds = {name: [speed(runs[name]) for runs in repeats] for name in methods}

        def row(name: str) -> list[str]:
            runs = [run for each in repeats for run in each[name]]
            rate = sum(run.output.bytes_read for run in runs) / sum(run.seconds for run in runs)
            pairs = zip(repeats[0][name], repeats[0][PLAIN], strict=True)
            same = sum(a.output.tokens == b.output.tokens for a, b in pairs)
            ratios = _ratio(speeds, name, PLAIN), _ratio(speeds, DEFAULT, name)
            share = f"{rate / statistics.median(bandwidths):.0%}"
            return [name, spread(speeds[name]), *ratios, share, f"{same} of {len(prompts)}"]

        sizes, memory = sorted(map(len, prompts)), spread([b / 1e9 for b in bandwidths], 1)
        print(f"{len(sizes)} prompts of {sizes[0]} to {sizes[-1]} tokens; memory: {memory} GB/s")
        header = ["Method", "Tokens/s", "Against our plain", "Our int8 draft against it"]
        table([*header, "Roofline", "Same tokens"], *map(row, methods))


def _ratio(figures: Figures, above: str, below: str) -> str:
    """Returns the spread over the repeats of one method's figure divided by another's."""
    pairs = zip(figures[above], figures[below], strict=True)
    return "" if above == below else spread([a / b for a, b in pairs])


def start_up(a: argparse.Namespace) -> None:
    """Prints the command's time to its first token and its peak memory, after one warm-up."""
    specjax_engine.launch(a.target, a.draft)
    seconds, peaks = zip(
        *(specjax_engine.launch(a.target, a.draft) for _ in range(a.repeats)), strict=True
    )
    figures = [spread(list(seconds), 1), spread([peak / 2**30 for peak in peaks])]
    table(["Seconds from launch to the first token", "Peak memory, GiB"], figures)


def main() -> None:
    """Runs the parts of the benchmark that `--only` names, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--per-group", type=int, default=2, help="prompts a category, half if long")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    a = parser.parse_args()
    if min(a.per_group, a.repeats) < 1:
        parser.error("--per-group and --repeats must be at least 1")
    workload.first_turns(a.questions)  # a bad file is refused before anything is timed

    if "start-up" in a.only:  # first, since a child's peak memory counts its parent's
        start_up(a)
    if parts := [part for part in a.only if part != "start-up"]:
        comparison = Comparison(a)
        for part in parts:
            getattr(comparison, part)()


if __name__ == "__main__":
    main()
