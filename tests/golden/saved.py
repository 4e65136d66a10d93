"""A saved state of each format, which every later version must resume.

`python -m tests.golden.saved` adds one of the current format. It never replaces one.
"""

import contextlib
import json
import tempfile
from pathlib import Path

import jax

import specjax as sj
from specjax.persistence.saving import FORMAT_VERSION
from tests.support import checkpoints
from tests.support.plug_ins import Penalty

HERE = Path(__file__).parent.resolve()
FOLDER = HERE / "saved-1"
OPTIONS = {"layout": "retained_frontier", "processors": [Penalty()]}


def decoder(target, draft):
    return sj.Decoder(target, draft=draft, k=4, **OPTIONS)


def midway(decoder):
    options = {"temperature": 1.0, "max_new_tokens": [14, 3, 0]}
    options |= {"top_p": [0.9, None, None], "stop": "never", "logit_bias": {7: 1.0}}
    state = sj.init(decoder, ["one", "two", "three"], jax.random.key(1), **options)
    return sj.step(decoder, state)[0]


def finish(decoder, state):
    while state.running.any():
        state, _ = sj.step(decoder, state)
    return state.output()


def main():
    (folder := HERE / f"saved-{FORMAT_VERSION}").mkdir()
    config = checkpoints.CONFIGS["llama"]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, noise in ("target", 0.0), ("draft", 0.05):
            tensors = checkpoints.random_tensors(config, 0, noise)
            checkpoints.write_chat(name, config, tensors, names_eos=True)
        both = decoder(sj.load("target"), sj.load("draft"))
    sj.save(folder, both, midway(both))
    for note in folder.rglob("commit_success.txt"):  # Orbax writes the folder's path there
        note.write_text("")
    (HERE / f"{folder.name}.json").write_text(
        json.dumps({"tokens": finish(both, midway(both))}) + "\n"
    )


if __name__ == "__main__":
    main()
