"""What specjax stored when it read tokenizers itself, for checkpoints that it now reads otherwise.

The files were written by running this module with the code of commit b5d6b8f.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import jax

import specjax as sj
from tests.golden.saved import finish
from tests.support import pieces

FOLDER = Path(__file__).parent.resolve() / "before-transformers"
CASES = {
    "eos": {"settings": {"eos_token": "<e>"}, "specials": ["<e>"]},
    "mapping": {"added_tokens": {"<e>": pieces.NEXT}},
}
CORPUS = ["a b c d e f g " * 9]
RUN = {"steps": 2, "batch_size": 2, "save_every": 1, "progress": False}


def target(folder, case):
    return pieces.load(Path(folder) / "target", **CASES[case])


def train(model, folder, corpus=CORPUS):
    texts = sj.training.read(corpus, model, length=8)
    drafter = sj.drafters.Medusa.create(model, depth=1, vocabulary=range(8))
    return sj.training.train(drafter, model, texts, folder, **RUN)


def interrupted(model, folder, corpus=CORPUS):
    """Trains until the first checkpoint."""
    save = sj.training.run_folder.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    stopping = mock.patch.object(sj.training.run_folder, "save", save_and_stop)
    with stopping, contextlib.suppress(KeyboardInterrupt):
        train(model, folder, corpus)


def save_state(folder, decoder):
    options = {"max_new_tokens": 8, "temperature": 1.0, "stop": "never"}
    options["logit_bias"] = {pieces.EOS: -100.0}
    state, _ = sj.step(decoder, sj.init(decoder, "a b", jax.random.key(0), **options))
    sj.save(folder, decoder, state)
    return finish(decoder, state)


def main():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        (out := Path("out")).mkdir()  # a relative path, since manifests record it
        eos, mapping = (target(case, case) for case in CASES)
        tokens = {"eos": save_state(out / "eos-state", sj.Decoder(eos, draft="lookup", k=2))}
        train(mapping, out / "drafter")
        interrupted(mapping, out / "run")
        interrupted(eos, out / "run-with-two-bos", [f"<s>{CORPUS[0]}"])
        small = sj.training.language_model(mapping, layers=1, width=4, context_length=64)
        texts = sj.training.read(CORPUS, mapping, length=8)
        sj.training.train(small, mapping, texts, out / "model", **RUN)
        for name in "drafter", "model":
            decoder = sj.Decoder(mapping, draft=sj.load(out / name), k=1)
            tokens[name] = save_state(out / f"{name}-state", decoder)
            shutil.rmtree(out / name / "checkpoints")
        for note in out.rglob("commit_success.txt"):  # Orbax writes the folder's path there
            note.write_text("")
        (out / "tokens.json").write_text(json.dumps(tokens) + "\n")
        shutil.copytree(out, FOLDER)


if __name__ == "__main__":
    main()
