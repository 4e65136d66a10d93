"""Times specjax against its own plain decoding and against transformers, in one process.

    pip install ".[peers]"
    python experiments/reference_workload.py question.jsonl

The file is Spec-Bench's data/spec_bench/question.jsonl (github.com/hemingkx/Spec-Bench).
docs/speed.md describes the method.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
import transformers
from workload import Method, Run, choose_prompts, describe_machine, measure, speed

import specjax as sj

PLAIN = "specjax, plain"


def our_methods(target: sj.Model, draft: str) -> dict[str, Method]:
    def run(draft: sj.Model | None, prompt: list[int], budget: int) -> list[int]:
        return sj.generate(target, prompt, draft=draft, max_new_tokens=budget)[0].tokens

    drafts = {
        PLAIN: None,
        "specjax, bf16 draft": sj.load(draft),
        "specjax, int8 draft": sj.load(draft, quantize="int8"),
    }
    return {name: functools.partial(run, model) for name, model in drafts.items()}


def their_methods(target: str, draft: str) -> dict[str, dict[str, Method]]:
    """transformers' settings, by the kind of decoding."""

    def run(model: Any, options: dict[str, Any], prompt: list[int], budget: int) -> list[int]:
        ids = torch.tensor([prompt])
        usual = {"attention_mask": torch.ones_like(ids), "do_sample": False}
        output = model.generate(ids, max_new_tokens=budget, **usual, **options)
        return output[0, len(prompt) :].tolist()

    kinds: dict[str, dict[str, Method]] = {"plain": {}, "draft": {}, "lookup": {}}
    for dtype in ("bfloat16", "float32"):
        load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=dtype)
        model, adaptive, fixed = load(target), load(draft), load(draft)
        fixed.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
        for kind, label, options in [
            ("plain", "plain", {}),
            ("draft", "draft, default schedule", {"assistant_model": adaptive}),
            ("draft", "draft, 4 tokens", {"assistant_model": fixed}),
            ("lookup", "prompt lookup", {"prompt_lookup_num_tokens": 5}),
        ]:
            kinds[kind][f"transformers, {dtype}, {label}"] = functools.partial(run, model, options)
    return kinds


def report(runs: dict[str, list[Run]]) -> None:
    plain = runs[PLAIN]
    assisted = [name for name in runs if name.startswith("transformers") and "plain" not in name]
    best = max(speed(runs[name]) for name in assisted)
    print(
        "| Method | Tokens/s | Against our plain (range over prompts) "
        "| Against transformers' best assisted | Same tokens as our plain |\n|---|---|---|---|---|"
    )
    for name, these in runs.items():
        pairs = list(zip(these, plain, strict=True))
        ratios = [speed([a]) / speed([b]) for a, b in pairs]
        same = sum(a.output == b.output for a, b in pairs)
        print(
            f"| {name} | {speed(these):.2f} | {speed(these) / speed(plain):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) | {speed(these) / best:.2f} "
            f"| {same} of {len(pairs)} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--per-group", type=int, default=2, help="prompts from each of 4 groups")
    arguments = parser.parse_args()

    target = sj.load(arguments.target)
    prompts = choose_prompts(arguments.questions, target, arguments.per_group)
    methods = our_methods(target, arguments.draft)
    for settings in their_methods(arguments.target, arguments.draft).values():
        trial = measure(settings, prompts[:1])
        fastest = max(trial, key=lambda name: speed(trial[name]))
        methods[fastest] = settings[fastest]
    runs = measure(methods, prompts)
    print(describe_machine(target, "torch", "transformers"))
    print(
        f"{len(prompts)} prompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens\n"
    )
    report(runs)


if __name__ == "__main__":
    main()
