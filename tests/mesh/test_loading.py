"""Weights on a mesh: where they lie, and that they are still the checkpoint's."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import specjax as sj
from specjax_models import CheckpointError, prefill
from specjax_models.checkpoints import matrix_stack
from specjax_models.contract.digests import identify
from tests.mesh.meshes import CONFIGS, mesh_of
from tests.support.tiers import thorough

TEXT = np.arange(24, dtype=np.int32).reshape(2, 12) * 7


@jax.jit
def logits_of(model):
    cache = prefill(model, np.pad(TEXT, ((0, 0), (0, 4))), np.full(2, 8, np.int32))
    block = sj.Block.chain(TEXT[:, 8:], np.full(2, 4, np.int32))
    return model.logits(model.extend(cache, block)[0], block.live)


def share(array):
    return array.addressable_shards[0].data.size / array.size


@pytest.mark.long(keep=0)
@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("llama", "1x4", {}),
        thorough("llama", "2x2", {"quantize": "int8"}),
        thorough("gemma3", "1x4", {"dtype": "bfloat16"}),
        thorough("t5", "2x2", {}),
        thorough("gpt2", "1x4", {}),
    ],
)
def test_a_sharded_model_has_the_logits_and_the_identity_of_a_whole_one(
    spread, name, shape, options
):
    sharded, whole = spread(shape, name, **options), spread(None, name, backend="xla", **options)
    np.testing.assert_allclose(logits_of(sharded), logits_of(whole), atol=1e-4)
    assert identify(sharded) == identify(whole)


def test_each_device_holds_its_share(spread):
    model = spread("2x2")
    shares = {name: share(array) for name, array in model.params.items()}
    halved = {f"{role}.weight" for role in ("embedding", "qkv", "out", "up", "down", "head")}
    assert shares == {
        name: 0.5 if name in {*halved, "qkv.bias", "up.bias"} else 1 for name in shares
    }
    assert share(model.empty_cache(4, 8).keys) == 1 / 4
    assert share(model.empty_cache(3, 8).keys) == 1 / 2  # each replica has all three rows
    whole = spread("2x2", replicate=True)
    assert all(share(x) == 1 and len(x.devices()) == 4 for x in whole.params.values())
    assert share(whole.empty_cache(4, 8).keys) == 1 / 2


def test_the_host_never_builds_or_reads_back_a_whole_stack(stored, monkeypatch):
    built, aligned = [], matrix_stack._aligned
    monkeypatch.setattr(matrix_stack, "_aligned", lambda *a: built.append(a[0]) or aligned(*a))
    read = lambda array: pytest.fail("read back") if isinstance(array, jax.Array) else array  # noqa: E731
    monkeypatch.setattr("specjax_models.contract.digests.to_host", lambda x: np.asarray(read(x)))
    model = sj.load(stored(), mesh=mesh_of("1x4"), progress=False)
    stacks = [array for array in model.params.values() if array.ndim == 3]
    assert sorted(built) == sorted(s.data.shape for x in stacks for s in x.addressable_shards)
    assert identify(model).adapter is None


def test_heads_that_the_mesh_does_not_divide_are_replicated_with_a_warning(stored, spread):
    with pytest.warns(UserWarning, match="axis of 4 does not divide the 6 heads and 2 K/V heads"):
        model = sj.load(stored("odd"), mesh=mesh_of("1x4"), progress=False)
    assert share(model.params["qkv.weight"]) == share(model.empty_cache(4, 8).keys) == 1
    np.testing.assert_allclose(logits_of(model), logits_of(spread(None, "odd")), atol=1e-4)


def test_params_of_another_layout_are_refused(spread):
    """They have the same shapes, and would give other logits without a word."""
    sharded = spread("2x2")
    for other in spread(None, backend="xla"), spread("2x2", replicate=True):
        for params in other.params, jax.device_get(other.params):
            with pytest.raises(ValueError, match="fit only a model that is sharded as theirs was"):
                sharded.with_params(params)
    swapped = sharded.with_params(spread("2x2", noise=0.1).params)
    np.testing.assert_array_equal(logits_of(swapped), logits_of(spread("2x2", noise=0.1)))


def test_what_cannot_be_placed_is_refused(stored, spread):
    with pytest.raises(ValueError, match=r"named 'data' and 'model', not \('dp',\)"):
        sj.load(stored(), mesh=Mesh(jax.devices("cpu"), ("dp",)))
    with pytest.raises(TypeError, match=r"must be a jax\.sharding\.Mesh, not \(2, 2\)"):
        sj.load(stored(), mesh=(2, 2))
    with pytest.raises(ValueError, match="'native' is for one CPU device"):
        sj.load(stored(), mesh=mesh_of("2x2"), backend="native")
    for target in spread(None), spread("1x4"):
        with pytest.raises(ValueError, match="is on a mesh that the target is not on"):
            sj.Decoder(target, draft=spread("2x2"))


@pytest.mark.long(keep=0)
@pytest.mark.parametrize("name", ["llama", thorough("t5")])
def test_a_random_model_is_the_same_everywhere_and_differs_by_its_seed(name):
    def logits(**options):
        return logits_of(sj.random_model(CONFIGS[name], dtype="float32", **options))

    one = logits()
    np.testing.assert_allclose(logits(mesh=mesh_of("1x4")), one, atol=1e-5)
    assert np.abs(logits(seed=1) - one).max() > one.std() > 0


def test_a_random_model_needs_a_config():
    with pytest.raises(CheckpointError, match="unsupported architecture None"):
        sj.random_model({})
    with pytest.raises(TypeError, match="fields of a config"):
        sj.random_model("llama")
