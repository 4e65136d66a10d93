"""Derivatives of a sharded model, against those on one device."""

import jax
import numpy as np
import optax
import pytest

import specjax as sj
from tests.mesh.meshes import CONFIGS, mesh_of
from tests.support import checkpoints
from tests.support.tiers import thorough

TOKENS = np.random.default_rng(0).integers(250, size=(2, 9))
LLAMA = CONFIGS["llama"] | {"num_hidden_layers": 1}  # with biases, and two K/V heads


def loss(params, model):
    logits = model.with_params(params, version=0).forward(TOKENS[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()


def both(folder, config, shape):
    checkpoints.write(folder, config)
    meshes = (mesh_of(shape), None)
    return (sj.load(folder, mesh=mesh, backend="xla", progress=False) for mesh in meshes)


def as_sharded(arrays, model):
    """One device's arrays, with the rows of each fused matrix in the order of the model's."""
    arranged = {}
    for name, array in arrays.items():
        arranged[name] = np.asarray(array)
        if cut := getattr(getattr(model, name.partition(".")[0]), "cut", None):
            spans = [span for shard in range(cut.row_shards) for span in cut.rows(shard)]
            arranged[name] = np.hstack([arranged[name][:, span] for span in spans])
    return arranged


@pytest.mark.long(keep=0)
@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (LLAMA, "1x4"),
        thorough(CONFIGS["gemma3"] | {"num_key_value_heads": 1}, "2x2"),
        thorough(CONFIGS["llama"] | {"num_key_value_heads": 1}, "1x4"),
        thorough(CONFIGS["gpt2"], "1x4"),  # no head is copied
    ],
)
def test_a_mesh_gives_the_gradients_of_one_device(tmp_path, config, shape):
    sharded, whole = both(tmp_path, config, shape)
    step = jax.jit(jax.value_and_grad(loss))
    (_, found), (_, expected) = (step(model.params, model) for model in (sharded, whole))
    for name, gradient in as_sharded(expected, sharded).items():
        np.testing.assert_allclose(found[name], gradient, atol=1e-5, err_msg=name)

    # Rows that came from one row of the checkpoint get the same bits, and so stay equal.
    cut = sharded.qkv.cut
    origin = as_sharded({"qkv.bias": np.arange(sum(cut.parts))[None]}, sharded)["qkv.bias"][0]
    first = np.unique(origin, return_index=True)[1][origin]
    for name in {"qkv.weight", "qkv.bias"} & found.keys():
        np.testing.assert_array_equal(found[name], np.asarray(found[name])[:, first])

    def after_a_step(model, gradients):
        return step(jax.tree.map(lambda x, g: x - 0.5 * g, model.params, gradients), model)[0]

    np.testing.assert_allclose(after_a_step(sharded, found), after_a_step(whole, expected), 1e-5)


@pytest.mark.thorough
def test_forward_mode_counts_a_copied_head_once(tmp_path):
    def slope(model):
        return jax.jvp(lambda params: loss(params, model), [model.params], [model.params])[1]

    np.testing.assert_allclose(*map(jax.jit(slope), both(tmp_path, LLAMA, "1x4")), rtol=1e-4)
