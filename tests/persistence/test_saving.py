import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import specjax as sj
from tests import golden
from tests.golden import saved
from tests.support.plug_ins import Penalty

ROOT = Path(__file__).parents[2]


def assert_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.fixture(scope="module")
def decoder(tiny):
    return saved.decoder(tiny(), tiny(noise=0.05))


@pytest.fixture(scope="module")
def state(decoder):
    return saved.midway(decoder)


@pytest.fixture
def path(tmp_path, decoder, state):
    path = tmp_path / "new" / "état 1"
    sj.save(path, decoder, state)
    return path


@pytest.mark.thorough
def test_a_new_process_gives_the_same_remaining_tokens(folder, path, decoder, state):
    script = """
import sys, specjax as sj
from tests.golden import saved
decoder = saved.decoder(sj.load(sys.argv[1]), sj.load(sys.argv[2]))
print(saved.finish(decoder, sj.resume(sys.argv[3], decoder)))
"""
    command = [sys.executable, "-c", script, folder("llama"), folder("llama", noise=0.05), path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == saved.finish(decoder, state) != state.output()


def test_a_state_of_format_1_resumes(decoder):
    state = sj.resume(saved.FOLDER, decoder)
    assert saved.finish(decoder, state) == golden.read("saved-1")["tokens"] != state.output()


def test_a_save_replaces_the_last_and_nothing_else_even_in_a_notebook(path, decoder, state):
    (path / "notes_1").mkdir()
    later, _ = sj.step(decoder, state)

    async def cell():  # a notebook's event loop is always running
        sj.save(path, decoder, later)
        return sj.resume(path, decoder)

    assert_equal(asyncio.run(cell()), later)
    assert sorted(p.name for p in path.iterdir()) == ["notes_1", "specjax-state_2"]


def test_plain_decoding_has_empty_arrays_and_saves(tiny, tmp_path):
    decoder = sj.Decoder(tiny())
    state = sj.init(decoder, [1], jax.random.key(0))
    sj.save(tmp_path, decoder, state)
    assert_equal(sj.resume(tmp_path, decoder), state)


def test_checksums_that_were_partly_unknown_are_saved_as_unknown(decoder, state, tmp_path):
    """That is all that the format can say of a state which `init` made under `jit`."""
    sj.save(tmp_path, decoder, state.replace(fingerprint=state.fingerprint.at[0, 1:3].set(0)))
    resumed = sj.resume(tmp_path, decoder)
    assert_equal(resumed.fingerprint, state.fingerprint.at[0, :3].set(0))
    sj.Journal(decoder, resumed)


def test_another_model_or_setting_is_refused_by_name(tiny, path):
    usual = {"target": tiny(), "draft": tiny(noise=0.05), "k": 4, **saved.OPTIONS}
    for error, change in [
        (sj.errors.TargetRevisionMismatch, {"target": tiny(seed=9)}),
        (sj.errors.TargetRevisionMismatch, {"target": tiny("gpt2")}),
        (sj.errors.DraftRevisionMismatch, {"draft": tiny()}),
        (sj.errors.ScheduleMismatch, {"k": 3}),
        (sj.errors.LayoutMismatch, {"layout": "replay_frontier"}),
        (sj.errors.ProcessorMismatch, {"processors": [Penalty(0.1)]}),
    ]:
        with pytest.raises(error):
            sj.resume(path, sj.Decoder(**usual | change))


def edit_header(path, change):
    (file,) = path.glob("*/header/metadata")
    header = json.loads(file.read_text())
    change(header)
    file.write_text(json.dumps(header))


def test_other_software_resumes_and_a_newer_format_does_not(path, decoder, state):
    edit_header(path, lambda header: header["manifests"][0].update(software=["jax 0.1"]))
    assert_equal(sj.resume(path, decoder), state)
    edit_header(path, lambda header: header.update(format_version=3))
    with pytest.raises(sj.errors.SaveError, match="format version 3"):
        sj.resume(path, decoder)


# After a failed read, TensorStore's other reads call back into an event loop that has closed.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_damage_to_any_file_is_refused_or_harmless(path, decoder, state, tmp_path):
    refused = 0
    for number, file in enumerate(p for p in sorted(path.rglob("*")) if p.is_file()):
        copy = shutil.copytree(path, tmp_path / str(number))
        (copy / file.relative_to(path)).write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        try:
            assert_equal(sj.resume(copy, decoder), state)
        except sj.errors.SaveError as error:
            refused += "is damaged" in str(error)
    assert refused >= 3
    edit_header(path, lambda header: header["digests"].update(tokens="0"))
    with pytest.raises(sj.errors.SaveError, match="tokens does not match its digest"):
        sj.resume(path, decoder)
    with pytest.raises(sj.errors.SaveError, match="holds no saved state"):
        sj.resume(tmp_path / "nowhere", decoder)


def test_an_interrupted_save_leaves_the_last_one_whole(path, decoder, state, monkeypatch):
    from orbax.checkpoint.handlers import JsonCheckpointHandler

    later, _ = sj.step(decoder, state)
    with monkeypatch.context() as patch:
        patch.setattr(JsonCheckpointHandler, "finalize", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            sj.save(path, decoder, later)
    assert len(list(path.iterdir())) == 2  # the arrays were written, under a temporary name
    assert_equal(sj.resume(path, decoder), state)
    sj.save(path, decoder, later)
    assert_equal(sj.resume(path, decoder), later)
    assert len(list(path.iterdir())) == 1
