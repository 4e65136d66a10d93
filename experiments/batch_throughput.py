"""Times 100 prompts of mixed lengths at batch sizes 1 and 8, and compares their tokens.

    python experiments/batch_throughput.py question.jsonl

The file is Spec-Bench's data/spec_bench/question.jsonl (github.com/hemingkx/Spec-Bench).
"""

import argparse
import functools
import random
import time
from pathlib import Path

from support import workload

import specjax as sj

PROMPTS, MAX_PROMPT_TOKENS, BUDGETS = 100, 128, range(8, 49)


def main() -> None:
    """Prints a Markdown table of the speed at each batch size."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    target = sj.load(arguments.target, dtype="float32")
    draft = sj.load(arguments.draft, quantize="int8")
    encoded = (
        workload.encode(text, target) for _, text in workload.first_turns(arguments.questions)
    )
    rng = random.Random(0)
    prompts = rng.sample([ids for ids in encoded if len(ids) <= MAX_PROMPT_TOKENS], PROMPTS)
    budgets = rng.choices(BUDGETS, k=PROMPTS)
    sizes = sorted(map(len, prompts))
    print(f"{target.backend.name}; prompts of {sizes[0]} to {sizes[-1]} tokens")
    print("| `batch_size` | Tokens/s | Same tokens as at 1 |\n|---|---|---|")

    texts: dict[int, list[list[int]]] = {}
    for size in 1, 8:
        run = functools.partial(sj.generate, target, draft=draft, k=4, batch_size=size)
        run(prompts[:size], max_new_tokens=2)  # compiles
        began = time.perf_counter()
        texts[size] = [result.tokens for result in run(prompts, max_new_tokens=budgets)]
        speed = sum(map(len, texts[size])) / (time.perf_counter() - began)
        same = sum(a == b for a, b in zip(texts[1], texts[size], strict=True))
        print(f"| {size} | {speed:.1f} | {same} of {PROMPTS} |", flush=True)


if __name__ == "__main__":
    main()
