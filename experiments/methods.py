"""Measures every method's tokens per round, and its speed against plain decoding.

    python experiments/methods.py question.jsonl

The file is Spec-Bench's data/spec_bench/question.jsonl (github.com/hemingkx/Spec-Bench).
docs/speed.md describes the method.
"""

import argparse
import functools
import re
from pathlib import Path
from typing import Any

from support import workload
from support.workload import TimedRun, speed

import specjax as sj
from specjax.controllers import Fixed

PLAIN = "Plain decoding"
TEMPERATURES = (0.0, 1.0)
PLANNED_SIZE = 6

Methods = dict[str, dict[str, Any]]  # the keywords of `generate`, by name


def greedy_methods(
    target: sj.Model, draft: sj.Model, foreign: sj.Model, texts: list[str]
) -> Methods:
    """Returns the methods that run at temperature 0.

    `foreign` is a model with another tokenizer, and `texts` are the corpus of the drafters that
    need one.
    """
    half = target.card.layers // 2
    return {
        "Draft model": {"draft": draft},
        "Lookup": {"draft": "lookup"},
        "Suffix, with the corpus": {"draft": sj.drafters.Suffix().extend(texts, target)},
        "Unigram, k = 1": {"draft": sj.drafters.Unigram.fit(texts, target), "k": 1},
        "Bigram, k = 2": {"draft": sj.drafters.Bigram.fit(texts, target), "k": 2},
        f"Early exit after {half} layers, k = 1": {"draft": f"early-exit:{half}", "k": 1},
        "Another tokenizer, string-level, k = 2": {"draft": foreign, "k": 2},
        "Lookahead": {"draft": "lookahead"},
        "Lookup of 3 tokens, then the model": {"draft": [sj.drafters.Lookup(shortest=3), draft]},
        "Tree [3, 2, 1]": {"draft": draft, "tree": [3, 2, 1]},
        "Dynamic tree": {"draft": draft, "tree": sj.trees.Dynamic()},
        "Heuristic controller": {"draft": draft, "k": "heuristic"},
        "Confidence controller": {"draft": draft, "k": "confidence"},
        "Cost-aware controller": {"draft": draft, "k": "cost-aware"},
        "Cost-aware controller on early exit": {"draft": f"early-exit:{half}", "k": "cost-aware"},
        "Relaxed match (inexact)": {"draft": draft, "rule": "relaxed"},
    }


def sampling_methods(draft: sj.Model, foreign: sj.Model, planned: sj.trees.Tree) -> Methods:
    """Returns the methods that run at temperature 1."""
    tree = {"draft": draft, "tree": [2, 1, 1]}
    return {
        "Token rule": {"draft": draft},
        "Block verification": {"draft": draft, "rule": "block"},
        "Gumbel coupling": {"draft": draft, "rule": "gumbel"},
        "Another tokenizer, intersection, k = 2": {"draft": foreign, "k": 2},
        "Tree [2, 1, 1], SpecInfer": tree | {"rule": "specinfer"},
        "Tree [2, 1, 1], Sequoia": tree | {"rule": "sequoia"},
        "Tree [2, 1, 1], traversal": tree | {"rule": "traversal"},
        f"Planned tree of {PLANNED_SIZE}, Sequoia": {"draft": draft, "tree": planned},
        "Lenience 0.5 (inexact)": {"draft": draft, "rule": "lenient"},
        "Typical acceptance (inexact)": {"draft": draft, "rule": "typical"},
    }


def learned_methods(folders: list[Path]) -> Methods:
    """Returns two chains and a tree for each folder's trained drafter."""
    methods: Methods = {}
    for drafter in (sj.load(folder, quantize="int8") for folder in folders):
        methods[f"Trained {drafter.kind}, k = 2"] = {"draft": drafter, "k": 2}
        methods[f"Trained {drafter.kind}, k = 3"] = {"draft": drafter, "k": 3}
        methods[f"Trained {drafter.kind}, dynamic tree of 4"] = {
            "draft": drafter,
            "tree": sj.trees.Dynamic(4, depth=3),
        }
    return methods


def plan_tree(target: sj.Model, draft: sj.Model, texts: list[str], budget: int) -> sj.trees.Tree:
    """Returns the tree that Sequoia's planner makes from the acceptance on untimed prompts."""
    prompts = [text[:200] for text in texts[:4]]
    options = {"tree": [4], "temperature": 1.0, "max_new_tokens": budget, "batch_size": 1}
    acceptance = sj.trees.measure(sj.generate(target, prompts, draft=draft, **options))
    tree = sj.trees.plan(acceptance, PLANNED_SIZE)
    print(f"acceptance {[round(a, 2) for a in acceptance]} gives {tree}")
    return tree


def report(runs: dict[str, list[TimedRun]]) -> None:
    """Prints a Markdown table that compares each method's runs with plain decoding's."""
    print("| Method | Tokens per round | Speed against plain (range over prompts) | Same text |")
    print("|---|---|---|---|")
    for name, these in runs.items():
        pairs = list(zip(these, runs[PLAIN], strict=True))
        ratios = [speed([a]) / speed([b]) for a, b in pairs]
        stats = [run.output.stats for run in these]
        per_round = sum(s.new_tokens for s in stats) / sum(s.rounds for s in stats)
        same = sum(a.output.tokens == b.output.tokens for a, b in pairs)
        print(
            f"| {name} | {per_round:.2f} | {speed(these) / speed(runs[PLAIN]):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) | {same} of {len(pairs)} |",
            flush=True,
        )


def main() -> None:
    """Times the methods at each temperature, and prints their tables."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--foreign", default="openai-community/gpt2", help="another tokenizer's")
    parser.add_argument("--per-group", type=int, default=2, help="prompts from each of 4 groups")
    parser.add_argument("--max-new-tokens", type=int, default=workload.NEW_TOKENS)
    parser.add_argument("--only", default="", metavar="REGEX", help="the methods to run")
    parser.add_argument("--trained", type=Path, nargs="+", default=[], help="drafters' folders")
    a = parser.parse_args()

    target = sj.load(a.target)
    draft, foreign = (sj.load(name, quantize="int8") for name in (a.draft, a.foreign))
    prompts = workload.choose_prompts(a.questions, target, a.per_group)
    texts = [
        text for kind, text in workload.first_turns(a.questions) if kind in workload.LONG_GROUPS
    ]
    print(workload.describe_machine(target))
    planned = plan_tree(target, draft, texts, a.max_new_tokens)
    trained = learned_methods(a.trained)
    groups = (
        greedy_methods(target, draft, foreign, texts) | trained,
        sampling_methods(draft, foreign, planned) | trained,
    )

    def run(options: dict[str, Any], prompt: list[int], budget: int) -> sj.Result:
        seed = prompts.index(prompt)
        return sj.generate(target, prompt, max_new_tokens=budget, seed=seed, **options)[0]

    for temperature, group in zip(TEMPERATURES, groups, strict=True):
        if chosen := {name: o for name, o in group.items() if re.search(a.only, name)}:
            methods = {
                name: functools.partial(run, {"k": Fixed(), "temperature": temperature} | options)
                for name, options in ({PLAIN: {}} | chosen).items()
            }
            runs = workload.measure(methods, prompts, a.max_new_tokens)
            print(f"\nTemperature {temperature:g}; plain: {speed(runs[PLAIN]):.2f} tokens/s\n")
            report(runs)


if __name__ == "__main__":
    main()
