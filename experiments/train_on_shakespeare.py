"""Trains a small language model from scratch, and then every learned drafter for it.

    python experiments/train_on_shakespeare.py tinyshakespeare.txt runs/shakespeare

Any text file of about a megabyte will do, and nothing is downloaded. A stopped run goes on when it
is started again. docs/learned.md describes the drafters.
"""

import argparse
from pathlib import Path
from typing import Any

import specjax as sj
from specjax import training

LENGTH, BATCH = 64, 8
PROMPTS, OPENING, NEW_TOKENS = 32, 16, 48


def tokens_per_round(target: sj.Model, draft: Any, prompts: list[list[int]]) -> list[float]:
    """Returns the tokens per round with k = 4, at temperature 1 and then at temperature 0."""
    found = []
    for temperature in 1.0, 0.0:
        options = {"max_new_tokens": NEW_TOKENS, "temperature": temperature}
        rollouts = sj.rollout(target, prompts, draft=draft, k=4, **options)
        found.append(float(rollouts.mask.sum() / rollouts.rounds.sum()))
    return found


def main() -> None:
    """Trains the target and each drafter, and prints a Markdown table of their acceptance."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the runs")
    parser.add_argument("--steps", type=int, default=400, help="the target gets four times as many")
    a = parser.parse_args()

    def train(name: str, trainee: Any, target: sj.Model | None, **options: Any) -> training.Trained:
        options = {"steps": a.steps, "batch_size": BATCH, "save_every": 400} | options
        return training.train(trainee, target, texts, a.out / name, **options)

    model = training.language_model(layers=4, width=128, context_length=LENGTH)
    texts = training.read(a.text.read_text(encoding="utf-8-sig"), model, length=LENGTH)
    run = train("target", model, None, steps=4 * a.steps)
    target, prompts = run.drafter, texts.split()[1].tokens[:PROMPTS, :OPENING].tolist()
    print(f"The target's held-out loss is {run.scores[-1].loss:.2f} nats a byte.\n")

    small = training.language_model(target, layers=1, width=64, context_length=LENGTH)
    runs = {kind: (each.create(target), None) for kind, each in sj.drafters.KINDS.items()}
    runs |= {f"model, {loss}": (small, loss) for loss in training.LOSSES}
    print(
        "| Drafter | Untrained | Trained | Tokens per round | When greedy |\n|---|---|---|---|---|"
    )
    for name, (untrained, loss) in runs.items():
        run = train(name.replace(", ", "-"), untrained, target, loss=loss)
        figures = [score.acceptance[0] for score in (run.scores[0], run.scores[-1])]
        figures += tokens_per_round(target, run.drafter, prompts)
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in figures)} |", flush=True)


if __name__ == "__main__":
    main()
