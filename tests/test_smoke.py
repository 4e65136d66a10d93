"""One use of each dependency. CI also runs this on the lowest versions that are allowed."""

import json

import jax

import specjax as sj
from specjax.cli import main
from tests.support import pieces


def test_a_model_loads_generates_saves_trains_and_is_benchmarked(tmp_path, capsys):
    folder = pieces.checkpoint(tmp_path / "model", {"chat_template": pieces.TEMPLATE})
    (prompts := tmp_path / "prompts.csv").write_text("id;prompt\n1;a b\n", encoding="utf-16")
    flags = ["--target", str(folder), "--prompts", str(prompts), "--regex", "[a-z]{3}", "--json"]
    assert main(["generate", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (len(result["text"]), result["stop_reason"]) == (3, pieces.EOS)

    target = sj.load(folder)
    texts = sj.training.read("a b c " * 20, target, length=8)
    drafter = sj.drafters.Medusa.create(target, depth=1)
    sj.training.train(drafter, target, texts, tmp_path / "run", steps=1, batch_size=2)
    decoder = sj.Decoder(target, draft=sj.load(tmp_path / "run"), k=1)
    state = sj.init(decoder, "a", jax.random.key(0), max_new_tokens=4)
    sj.save(tmp_path / "state", decoder, state)
    assert (sj.resume(tmp_path / "state", decoder).tokens == state.tokens).all()

    options = {"k": 1, "max_new_tokens": 4, "repeats": 1, "folder": tmp_path / "bench"}
    sj.bench(target, ["a"], draft=decoder.drafter, **options)
    assert (
        "<svg" in (report := (tmp_path / "bench" / "report.html").read_text()) or "<img" in report
    )
