"""Writes windows.json from transformers: `python -m tests.golden.make_windows`.

Its texts go several times round a windowed layer's ring. It needs torch and transformers, and
imports nothing of specjax.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.golden import make
from tests.support import checkpoints

NAMES = ["gemma3", "mistral", "mistral-alternating"]


def continuations(folder):
    prompts = [np.random.RandomState(size).randint(258, size=size).tolist() for size in (230, 110)]
    greedy = {}
    for name in NAMES:
        model = make.load(checkpoints.write(folder / name, checkpoints.CONFIGS[name]))
        greedy[name] = [make.greedy(model, prompt, 170) for prompt in prompts]
    return {"prompts": prompts, "greedy": greedy}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        make.save("windows", continuations(Path(scratch)))
