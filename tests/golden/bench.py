"""Writes the results of a small benchmark in today's format, for later versions to open."""

import tempfile
from pathlib import Path

import specjax as sj
from specjax.benchmark.sample_file import FORMAT_VERSION
from tests.support import checkpoints

if __name__ == "__main__":
    target = sj.random_model(checkpoints.llama())
    options = {"draft": "lookup", "k": 2, "max_new_tokens": 6, "repeats": 1}
    (folder := Path(__file__).with_name(f"bench-{FORMAT_VERSION}")).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        sj.bench(target, {"a": [[1, 2, 1]], "b": [[3]]}, folder=scratch, **options)
        for name in "results.json", "samples.jsonl":
            (folder / name).write_bytes(Path(scratch, name).read_bytes())
