import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax_models import Block, prefill
from tests import golden
from tests.support import checkpoints
from tests.support.tiers import grid
from tests.support.trees import ancestry

GOLDEN = golden.read("tiny")
TEXT = GOLDEN["text"]


@jax.jit
def score(model, cache, block):
    features, cache = model.extend(cache, block)
    return model.logits(features, block.live)[0], cache


def chain(tokens):
    return Block.chain(jnp.array([tokens]), jnp.array([len(tokens)]))


def logits(model, tokens=TEXT):
    return score(model, model.empty_cache(1, 80), chain(tokens))[0]


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("name", GOLDEN["logits"])
def test_logits_match_transformers(tiny, name, backend):
    actual = logits(tiny(name, backend=backend))[::23, ::16]
    np.testing.assert_allclose(actual, GOLDEN["logits"][name], atol=1e-4)


@pytest.mark.long(keep=1)
@pytest.mark.parametrize(
    ("name", "backend"),
    grid(
        ["llama", "gpt2"],
        [pytest.param("native-portable", marks=pytest.mark.native), "xla"],
        quick=lambda *case: case == ("llama", "xla"),
    ),
)
def test_bfloat16_rounds_the_weights_and_nothing_else(tiny, tmp_path, name, backend):
    config = checkpoints.CONFIGS[name]
    tensors = {k: v.astype(jnp.bfloat16) for k, v in checkpoints.random_tensors(config).items()}
    stored = checkpoints.write(tmp_path, config, tensors)
    with jax.default_device(jax.devices("cpu")[0]):
        widened = logits(sj.load(stored, dtype="float32", backend=backend))
        for model in (
            sj.load(stored, backend=backend),
            tiny(name, dtype="bfloat16", backend=backend),
        ):
            assert model.up.weight.nbytes < 0.51 * tiny(name, backend=backend).up.weight.nbytes
            np.testing.assert_allclose(logits(model), widened, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_rounded_operands_cost_no_more_than_twice_what_rounded_weights_do(tiny, name):
    exact, weights = logits(tiny(name)), logits(tiny(name, dtype="bfloat16", backend="xla"))
    assert np.std(logits(tiny(name, dtype="bfloat16")) - weights) < 2 * np.std(weights - exact)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_int8_is_smaller_and_close(tiny, name):
    exact, quantized = tiny(name), tiny(name, quantize="int8")
    assert quantized.up.weight.nbytes * 4 == exact.up.weight.nbytes
    assert 0 < np.std(logits(quantized) - logits(exact)) < 0.1 * np.std(logits(exact))
    in_xla = logits(tiny(name, quantize="int8", backend="xla"))
    np.testing.assert_allclose(logits(quantized), in_xla, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_tree_scores_each_path_and_commits_one(tiny, name):
    model, parents = tiny(name), [-1, 0, 0, 1, 2, 4]
    tokens, visible = np.array([9, 8, 7, 6, 5, 4]), ancestry(parents)
    cache = jax.jit(prefill)(model, jnp.array([TEXT + [0] * 10]), jnp.array([66]))
    block = Block(tokens[None], visible.sum(axis=1, dtype="int32")[None] - 1, visible[None])
    scores, cache = score(model, cache, block)

    def after(path):
        text = [*TEXT[:66], *path]
        return logits(model, text + [0] * (71 - len(text)))[len(text) - 1]

    for node in range(len(parents)):
        np.testing.assert_allclose(scores[node], after(tokens[visible[node]]), atol=1e-4)
    cache = model.commit(cache, cache.length + 4, jnp.array([[0, 2, 4, 5]]))
    np.testing.assert_allclose(
        score(model, cache, chain([3]))[0][0], after([9, 7, 5, 4, 3]), atol=1e-4
    )


def test_the_xla_back_end_has_gradients(tiny):
    def loss(model):
        return jax.nn.log_softmax(logits(model, TEXT[:5]))[-1, 7]

    model = tiny(backend="xla")
    gradient = jax.jit(jax.grad(lambda params: loss(model.with_params(params))))(model.params)
    params, gradient = jax.device_get((model.params, gradient))
    squared = sum(np.sum(g**2) for g in jax.tree.leaves(gradient))
    moved = jax.device_put(jax.tree.map(lambda w, g: w + 1e-2 * g / squared, params, gradient))
    assert loss(model.with_params(moved)) - loss(model) == pytest.approx(1e-2, rel=0.05)
