"""Saved states of models with sliding windows, whose texts are far longer than the windows.

`python -m tests.golden.windowed` adds those of the current format. It never replaces one.
"""

import contextlib
import json
import tempfile
from pathlib import Path

import jax
import numpy as np

import specjax as sj
from specjax.persistence.saving import FORMAT_VERSION
from tests.golden.saved import finish
from tests.support import checkpoints
from tests.support.checkpoints import FULL, SLIDING

HERE = Path(__file__).parent.resolve()
_SMALL = {"model_type": "mistral", "head_dim": 4, "num_key_value_heads": 1}
CONFIGS = {
    "mixed": checkpoints.llama(
        **_SMALL, num_hidden_layers=3, sliding_window=7, layer_types=[SLIDING, FULL, SLIDING]
    ),
    "sliding": checkpoints.llama(**_SMALL, sliding_window=20),
}


def load(folder, name, noise=0.0, **options):
    tensors = checkpoints.random_tensors(CONFIGS[name], 0, noise)
    path = checkpoints.write(Path(folder) / f"{name}-{noise}", CONFIGS[name], tensors)
    return sj.load(path, progress=False, **options)


def decoder(folder, name, **options):
    """The mixed model has a windowed draft model, and the other drafts with its first layer."""
    target = load(folder, name, **options)
    if name == "mixed":
        return sj.Decoder(target, draft=load(folder, name, 0.05, **options), k=4)
    return sj.Decoder(target, draft="early-exit:1", k=3, layout="retained_frontier")


def midway(decoder):
    prompts = [np.random.RandomState(n).randint(256, size=n).tolist() for n in (370, 240, 3)]
    options = {"temperature": [0.0, 1.0, 1.0], "max_new_tokens": 40}
    state = sj.init(decoder, prompts, jax.random.key(1), **options)
    for _ in range(3):
        state, _ = sj.step(decoder, state)
    return state


def main():
    (folder := HERE / f"windowed-{FORMAT_VERSION}").mkdir()
    tokens = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in CONFIGS:
            both = decoder(".", name)
            sj.save(folder / name, both, state := midway(both))
            tokens[name] = finish(both, state)
    for note in folder.rglob("commit_success.txt"):  # Orbax writes the folder's path there
        note.write_text("")
    (HERE / f"{folder.name}.json").write_text(json.dumps(tokens) + "\n")


if __name__ == "__main__":
    main()
