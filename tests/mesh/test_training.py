"""Data-parallel training, against training on one device."""

import numpy as np
import pytest

import specjax as sj
from specjax import cli, training
from specjax.training import api, run_folder
from tests.mesh.meshes import mesh_of

TEXTS = np.random.default_rng(0).integers(9, size=(40, 12), dtype=np.int32)
OPTIONS = {"steps": 12, "batch_size": 4, "save_every": 6, "progress": False}


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("eagle", "2x2"), ("distilled", "1x4"), ("lm", "4x1")],
)
def test_a_mesh_gives_the_scores_of_one_device(spread, tmp_path, monkeypatch, kind, shape):
    def train(on):
        target = None if kind == "lm" else spread(on, backend="xla")
        trainee = {
            "eagle": lambda: sj.drafters.Eagle.create(target, depth=2),
            "distilled": lambda: spread(on, noise=0.5, replicate=True),
            "lm": lambda: training.language_model(layers=1, width=16),
        }[kind]()
        mesh = mesh_of(on) if on and kind == "lm" else None
        return training.train(trainee, target, TEXTS, tmp_path / str(on), mesh=mesh, **OPTIONS)

    def spy(state, target, texts, **options):
        rows.add(len(texts.tokens.addressable_shards[0].data))
        return training.train_step(state, target, texts, **options)

    alone, rows = train(None), set()
    monkeypatch.setattr(api, "train_step", spy)
    together = train(shape)
    assert rows == {4 // int(shape[0])}
    losses = [[score.loss for score in each.scores] for each in (together, alone)]
    np.testing.assert_allclose(*losses, rtol=1e-3)
    assert abs(losses[0][-1] / losses[0][0] - 1) > 0.01
    assert all(len(array.devices()) == 4 for array in together.drafter.params.values())


def test_a_host_does_not_restore_from_a_folder_that_a_quicker_one_has_just_made(tmp_path):
    (tmp_path / run_folder.CHECKPOINTS).mkdir()
    assert run_folder.restore(tmp_path, None) is None


def test_what_cannot_be_spread_is_refused_before_any_work(spread, tmp_path, capsys):
    def train(trainee, target, **options):
        training.train(trainee, target, TEXTS, tmp_path / "run", **OPTIONS | options)

    with pytest.raises(ValueError, match="multiple of the mesh's 2 replicas, not 3"):
        train(spread(None), spread("2x2"), batch_size=3)
    with pytest.raises(ValueError, match="the target is not on this mesh"):
        train(spread(None), spread(None), mesh=mesh_of("2x2"))
    with pytest.raises(ValueError, match="load it with replicate=True"):
        train(spread("2x2"), spread("2x2"))
    command = ["train", "lm", "--corpus", "absent", "--out", str(tmp_path / "run")]
    assert cli.main([*command, "--mesh", "64x1"]) == 1
    assert "needs 64 devices" in capsys.readouterr().err and not (tmp_path / "run").exists()
