"""Layers with arrays of their own compute, digest and train as the stacked ones of a CPU do."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax.training import trainees
from specjax_models import Backend, Block, first_cache, random_model
from specjax_models.contract.digests import identify
from specjax_models.contract.stacks import has_unstacked, laid_out, stacked
from specjax_models.contract.versions import with_leaves
from specjax_models.nn.attention import Attention
from tests.golden import drafters, read
from tests.golden import stacked as before
from tests.mesh import meshes
from tests.support import checkpoints
from tests.support.tiers import thorough

RECORD = json.loads((before.FOLDER / "record.json").read_text())
GOLDEN = read("families")


@jax.jit
def logits(model):
    """The logits after each token of the golden text. T5's source is the start of that text."""
    text = np.array([GOLDEN["text"]], "int32")
    cache = first_cache(model, jnp.pad(text, [(0, 0), (0, 80)]), jnp.array([GOLDEN["source"]]))
    block = Block.chain(text, np.array([text.size]))
    return model.logits(model.extend(cache, block)[0], block.live)[0]


@pytest.fixture
def unroll(monkeypatch):
    """After `unroll()`, new weights have an accelerator's layout on every back end."""
    return lambda on=True: monkeypatch.setattr(Backend, "unrolls_layers", on)


def test_accelerators_and_their_interpreters_unroll():
    assert Backend("cuda", "xla").unrolls_layers and Backend("tpu", "pallas-tpu").unrolls_layers
    assert Backend("cpu", "pallas-triton-interpret").unrolls_layers
    assert not Backend("cpu", "xla").unrolls_layers


@pytest.mark.long(keep=3)
@pytest.mark.parametrize("name", ["gemma3", *map(thorough, ["flan-t5", "t5", "qwen2", "qwen3"])])
def test_unrolled_logits_match_transformers(tmp_path, unroll, name):
    unroll()
    model = before.load(tmp_path, name)
    assert all(len(array) == 1 for array in model.params.values()) and has_unstacked(model)
    np.testing.assert_allclose(logits(model)[::23, ::16], GOLDEN["logits"][name], atol=1e-4)


@pytest.mark.parametrize("is_unrolled", [thorough(False), True])
def test_digests_are_those_that_were_stored(tmp_path, unroll, is_unrolled):
    unroll(is_unrolled)
    assert before.digests(tmp_path) == RECORD["digests"]


def test_a_changed_layer_gives_one_identity_in_both_layouts(tmp_path, unroll):
    unroll(False)
    whole = before.load(tmp_path, "gemma3")
    unroll()
    apart = before.load(tmp_path, "gemma3")
    assert identify(apart) == identify(whole) and identify(apart).adapter is None

    changed = whole.params | {"up.weight": whole.params["up.weight"].at[2, 0, 0].set(9)}
    whole, apart = (with_leaves(model, laid_out(changed, model.params)) for model in (whole, apart))
    assert identify(apart) == identify(whole) and identify(apart).adapter is not None


def test_params_convert_between_the_layouts(tmp_path, unroll):
    unroll(False)
    whole = before.load(tmp_path, "gemma3").params
    unroll()
    apart = before.load(tmp_path, "gemma3").params
    assert list(whole) == RECORD["params"]
    np.testing.assert_array_equal(apart["qkv.weight[2]"], whole["qkv.weight"][2:])
    np.testing.assert_equal(stacked(apart), jax.device_get(whole))
    np.testing.assert_equal(*jax.device_get((laid_out(whole, apart), apart)))


@pytest.mark.parametrize(("is_unrolled", "traces"), [(True, 2), (False, 3)])
def test_like_layers_are_traced_once(monkeypatch, unroll, is_unrolled, traces):
    """Gemma's 26 layers are four periods of five windowed layers and a global one, and two more."""
    unroll(is_unrolled)
    model, calls = random_model(checkpoints.gemma(num_hidden_layers=26), backend="xla"), []
    call = Attention.__call__
    monkeypatch.setattr(Attention, "__call__", lambda *given: calls.append(1) or call(*given))
    block = Block.chain(np.zeros((1, 2), "int32"), np.array([2]))
    jax.eval_shape(lambda model: model.extend(model.empty_cache(1, 8), block), model)
    assert len(calls) == traces


@pytest.mark.thorough
def test_a_stored_run_goes_on_unrolled_and_then_stacked_again(tmp_path, unroll):
    folder = shutil.copytree(before.FOLDER / "run", tmp_path / "run")
    unroll()
    before.interrupted(folder)
    unroll(False)
    losses = [score.loss for score in before.train(folder).scores]
    assert losses == pytest.approx(RECORD["losses"], rel=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["medusa", "dflash"])
def test_a_stored_drafter_loads_unrolled_and_saves_the_same(tiny, tmp_path, unroll, kind):
    record, target = read("drafters-1")[kind], tiny()
    whole = sj.load(drafters.write(tmp_path, record), backend="xla")
    unroll()
    apart = sj.load(tmp_path, backend="xla")
    assert has_unstacked(apart) and apart.weights_description() == whole.weights_description()
    np.testing.assert_allclose(drafters.logits(apart, target), record["logits"], atol=1e-4)

    trainees.save(tmp_path / "again", apart, {})
    again = sj.load(tmp_path / "again", backend="xla")
    np.testing.assert_equal(stacked(again.params), jax.device_get(whole.params))


@pytest.mark.thorough
def test_unrolled_layers_are_sharded_as_stacks_are(tmp_path, unroll):
    folder = checkpoints.write(tmp_path, meshes.CONFIGS["llama"])
    options = {"backend": "xla", "mesh": meshes.mesh_of("1x4"), "quantize": "int8"}
    unroll(False)
    whole = sj.load(folder, **options)
    unroll()
    apart = sj.load(folder, **options)
    assert (apart.card.loaded, identify(apart)) == (whole.card.loaded, identify(whole))
    for name in "qkv.weight", "qkv.scale", "qkv.bias", "down.weight":
        assert apart.params[f"{name}[1]"].sharding == whole.params[name].sharding
    np.testing.assert_allclose(logits(apart), logits(whole), atol=1e-5)
