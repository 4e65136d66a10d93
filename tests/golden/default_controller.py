"""States under the default controller, from before it priced by rows, and the tokens they go on to.

The files were written by running this module with the code of commit b5d6b8f.
"""

import contextlib
import json
import tempfile
from pathlib import Path

import jax

import specjax as sj
from tests.support import checkpoints

FOLDER = Path(__file__).parent.resolve() / "default-controller"
# A good draft meets the AVX2 kernels' cliff, and a poor one idles and is tried again.
NOISE = {"native-avx2": 0.01, "xla": 0.2}
CONFIG = checkpoints.llama(hidden_size=48, num_key_value_heads=1, max_position_embeddings=96)


def decoder(folder, backend):
    def load(name, noise, **options):
        tensors = checkpoints.random_tensors(CONFIG, 0, noise)
        path = checkpoints.write_chat(Path(folder) / name, CONFIG, tensors, names_eos=True)
        return sj.load(path, backend=backend, progress=False, **options)

    draft = load("draft", NOISE[backend], quantize="int8")
    return sj.Decoder(load("target", 0.0), draft=draft)


def finish(decoder, state):
    """Returns each row's tokens, and its number of drafts in each round."""
    drafts = []
    while state.running.any():
        state, info = sj.step(decoder, state)
        drafts.append(info.proposed.tolist())
    return {"tokens": state.output(), "drafts": drafts}


def main():
    found = {}
    for backend in NOISE:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            both = decoder(".", backend)
        options = {"temperature": [1.0, 0.7, 0.0], "max_new_tokens": 72}
        options["logit_bias"] = {checkpoints.EOS: -100.0}
        state = sj.init(both, [[1, 2], [3], [4, 5, 6]], jax.random.key(2), **options)
        for _ in range(2):
            state, _ = sj.step(both, state)
        sj.save(FOLDER / backend, both, state)
        found[backend] = finish(both, state)
    for note in FOLDER.rglob("commit_success.txt"):  # Orbax writes the folder's path there
        note.write_text("")
    (FOLDER / "outcomes.json").write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
