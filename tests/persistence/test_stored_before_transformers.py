"""What commit b5d6b8f stored still opens, where a checkpoint's EOS ids or tokens are now others."""

import json
import shutil

import pytest

import specjax as sj
from tests.golden import before_transformers as before
from tests.golden.saved import finish
from tests.support import pieces

TOKENS = json.loads((before.FOLDER / "tokens.json").read_text())


def stored_manifest(name):
    header = before.FOLDER / f"{name}-state" / "specjax-state_1" / "header" / "metadata"
    return sj.Manifest.from_dict(json.loads(header.read_text())["manifests"][0])


def test_a_state_resumes_although_the_tokenizers_eos_now_stops(tmp_path):
    decoder = sj.Decoder(before.target(tmp_path, "eos"), draft="lookup", k=2)
    assert stored_manifest("eos").eos_ids == (2,) != decoder.target.card.eos_ids
    state = sj.resume(before.FOLDER / "eos-state", decoder)
    assert finish(decoder, state) == TOKENS["eos"]

    files = {"generation_config": {"eos_token_id": 7}}
    other = pieces.load(tmp_path / "other", **before.CASES["eos"], **files)
    with pytest.raises(sj.errors.EosMismatch):
        sj.resume(before.FOLDER / "eos-state", sj.Decoder(other, draft="lookup", k=2))


@pytest.mark.parametrize("name", ["drafter", "model"])
def test_a_draft_and_its_state_fit_although_the_target_has_more_tokens(tmp_path, name):
    target, draft = before.target(tmp_path, "mapping"), sj.load(before.FOLDER / name)
    assert stored_manifest(name).token_mapping != target.card.tokenizer.mapping_digest
    decoder = sj.Decoder(target, draft=draft, k=1)
    assert finish(decoder, sj.resume(before.FOLDER / f"{name}-state", decoder)) == TOKENS[name]


def test_another_mapping_is_still_refused(tmp_path):
    other = pieces.load(tmp_path, specials=["<other>"])
    with pytest.raises(ValueError, match="token mapping"):
        sj.Decoder(other, draft=sj.load(before.FOLDER / "drafter"))
    with pytest.raises(sj.errors.TokenMappingMismatch):
        sj.resume(before.FOLDER / "model-state", sj.Decoder(other))


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_unfinished_run_goes_on_although_the_target_has_more_tokens(tmp_path):
    folder = shutil.copytree(before.FOLDER / "run", tmp_path / "run")
    done = before.train(before.target(tmp_path, "mapping"), folder)
    whole = json.loads((before.FOLDER / "drafter" / "training.json").read_text())["scores"]
    assert [score.loss for score in done.scores] == pytest.approx([s["loss"] for s in whole], 1e-4)


def test_an_unfinished_run_goes_on_without_its_second_bos_and_then_keeps_to_its_text(tmp_path):
    folder = shutil.copytree(before.FOLDER / "run-with-two-bos", tmp_path / "run")
    target, corpus = before.target(tmp_path, "eos"), [f"<s>{before.CORPUS[0]}"]
    with pytest.warns(UserWarning, match="began on other tokens"):
        before.interrupted(target, folder, corpus)
    with pytest.raises(ValueError, match="another text"):
        before.train(target, folder, ["z y x " * 20])
    assert [score.step for score in before.train(target, folder, corpus).scores] == [0, 1, 2]
