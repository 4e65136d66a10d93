"""A layer's plain arrays load, compute, save and are made up."""

import dataclasses

import jax
import numpy as np
import pytest

import specjax as sj
from specjax.training import trainees
from specjax_models import Backend, random_model
from specjax_models.families import FAMILIES, llama
from specjax_models.nn.kinds import Values
from specjax_models.nn.mlp import MLP
from tests.support import checkpoints
from tests.support.weights import assert_same_weights

CONFIG, TOKENS = checkpoints.llama(), np.arange(5, 9)[None]


@dataclasses.dataclass(frozen=True)
class ScaledMLP(MLP):
    def parts(self, width):
        return {**super().parts(width), "gain": Values((1, 1, width), fill=1.0)}

    def __call__(self, parts, x, live):
        return super().__call__(parts, x, live) * parts["gain"]()


@pytest.fixture(autouse=True)
def _family(monkeypatch):
    def architecture(config):
        kinds = (ScaledMLP(CONFIG["intermediate_size"], "silu", gated=True),) * 2
        return dataclasses.replace(llama.common(config), feed_forwards=kinds)

    modules = {**llama.FAMILY.modules, "gain": ("layers.{}.gain",)}
    family = dataclasses.replace(llama.FAMILY, architecture=architecture, modules=modules)
    monkeypatch.setitem(FAMILIES, "scaled", family)


@pytest.mark.parametrize("is_unrolled", [False, True])
def test_each_layer_gets_its_own_array_and_saves_it(tmp_path, monkeypatch, is_unrolled):
    monkeypatch.setattr(Backend, "unrolls_layers", is_unrolled)
    scaled, folded = checkpoints.random_tensors(CONFIG), checkpoints.random_tensors(CONFIG)
    for layer, gain in enumerate(np.random.default_rng(0).random((2, 36), np.float32)):
        scaled[f"model.layers.{layer}.gain"] = gain[None, None]
        folded[f"model.layers.{layer}.mlp.down_proj.weight"] *= gain[:, None]
    model, twin = (
        sj.load(checkpoints.write(tmp_path / kind, CONFIG | {"model_type": kind}, t), backend="xla")
        for kind, t in [("scaled", scaled), ("llama", folded)]
    )
    forward = jax.jit(type(model).forward)
    np.testing.assert_allclose(forward(model, TOKENS), forward(twin, TOKENS), atol=1e-4)
    trainees.save(tmp_path / "saved", model, {})
    assert_same_weights(sj.load(tmp_path / "saved", backend="xla"), model)


def test_a_random_model_fills_the_array():
    model = random_model(CONFIG | {"model_type": "scaled"}, backend="xla")
    np.testing.assert_array_equal(model.gain(1), np.ones((1, 1, 36)))
