"""Trains EAGLE-3 for SmolLM2 on its own answers, for the table of every method.

    python experiments/train_for_smollm2.py question.jsonl runs/smollm2

The file is Spec-Bench's data/spec_bench/question.jsonl (github.com/hemingkx/Spec-Bench). The
prompts that the benchmarks time are left out. A stopped run goes on when it is started again.
"""

import argparse
from pathlib import Path

from support import workload

import specjax as sj

LENGTH = 192
VOCABULARY = 4096


def main() -> None:
    """Samples the target's answers, trains the drafter, and prints its first and last scores."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("out", type=Path, help="a folder for the samples and the drafter")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--n", type=int, default=3, help="samples of each prompt")
    parser.add_argument("--steps", type=int, default=500)
    a = parser.parse_args()

    target = sj.load(a.target)
    timed = workload.choose_prompts(a.questions, target, per_group=2)
    groups = workload.short_prompts(a.questions, target).values()
    prompts = [prompt for group in groups for prompt in group if prompt not in timed]
    options = {"length": LENGTH, "n": a.n, "temperature": 0.7, "folder": a.out / "eagle3"}
    texts = sj.training.sample(target, prompts, **options)
    print(f"{(texts.length - texts.start).sum():,} tokens in answer to {len(prompts)} prompts")

    drafter = sj.drafters.Eagle3.create(target, depth=3, vocabulary=texts.commonest(VOCABULARY))
    options = {"steps": a.steps, "batch_size": 4, "learning_rate": 2e-3}
    run = sj.training.train(drafter, target, texts, a.out / "eagle3", **options)
    print(run.scores[0], run.scores[-1], sep="\n")


if __name__ == "__main__":
    main()
