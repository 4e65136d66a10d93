"""What specjax stored and digested when every back end held its layers in stacks.

The files were written by running this module with the code of commit b5d6b8f.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import specjax as sj
from specjax_models import random_model
from specjax_models.contract.digests import identify, tree_digest
from tests.support import checkpoints

FOLDER = Path(__file__).parent.resolve() / "stacked"
LOADS = {
    "gpt2": {},
    "gemma3": {"dtype": "bfloat16"},
    "qwen3": {"quantize": "int8"},
    "flan-t5": {},
}
RUN = {"steps": 3, "batch_size": 2, "save_every": 1, "progress": False}


def load(folder, name, **options):
    path = checkpoints.write(Path(folder) / name, checkpoints.CONFIGS[name])
    return sj.load(path, backend="xla", progress=False, **options)


def digests(folder):
    """Eleven layers show whether the tenth is put before the second."""
    models = {name: load(folder, name, **options) for name, options in LOADS.items()}
    models["random"] = random_model(checkpoints.llama(num_hidden_layers=11), backend="xla")
    found = {name: [model.card.revision, *model.card.loaded] for name, model in models.items()}
    fresh = sj.training.language_model(layers=11, width=4)
    found["fresh"] = identify(fresh).revision
    found["versioned"] = identify(fresh.with_params(fresh.params, version=1)).revision
    for kind, sizes in {"dflash": {"layers": 11}, "medusa": {"vocabulary": [1, 2]}}.items():
        found[kind] = tree_digest(sj.drafters.KINDS[kind].create(fresh, **sizes))
    return found


def train(folder):
    model = sj.training.language_model(layers=2, width=4, mlp_width=2, context_length=64)
    texts = sj.training.read(["a b c d e f g " * 9], model, length=8)
    return sj.training.train(model, None, texts, folder, **RUN)


def interrupted(folder):
    """Trains until the next checkpoint."""
    save = sj.training.run_folder.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    stopping = mock.patch.object(sj.training.run_folder, "save", save_and_stop)
    with stopping, contextlib.suppress(KeyboardInterrupt):
        train(folder)


def main():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        interrupted("out/run")
        record = {
            "digests": digests("."),
            "losses": [score.loss for score in train("whole").scores],
            "params": list(load(".", "gemma3").params),
        }
        for note in Path("out").rglob("commit_success.txt"):  # Orbax writes the folder's path there
            note.write_text("")
        Path("out/record.json").write_text(json.dumps(record) + "\n")
        shutil.copytree("out", FOLDER)


if __name__ == "__main__":
    main()
