"""What a token may see, shown on whole models."""

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import specjax as sj
from specjax_models import prefill

HUB = pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)


@pytest.fixture(scope="module", params=["llama", "gpt2", HUB])
def model(tiny, request):
    return sj.load(request.param, dtype="float32") if "/" in request.param else tiny(request.param)


@jax.jit
def logits(model, prompt_length, block):
    text = jnp.arange(50, 82)[None, :]
    features, _ = model.extend(prefill(model, text, jnp.array([prompt_length])), block)
    return model.logits(features, block.live)[0]


def chain(tokens):
    return sj.Block.chain(jnp.array([tokens + [0] * (7 - len(tokens))]), jnp.array([len(tokens)]))


def test_the_mask_is_rectangular_and_block_diagonal():
    assert sj.visibility([2, 3], [0, 1, 2, 3]).tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    requests = {"query_requests": [7, 9, 9], "key_requests": [7, 7, 9, 9]}
    mask = sj.visibility([1, 0, 1], [0, 1, 0, 1], **requests)
    assert mask.tolist() == [[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]
    with pytest.raises(ValueError, match="both"):
        sj.visibility([0], [0], key_requests=[0])


def test_a_later_draft_changes_no_earlier_row(model):
    tokens = [40, 41, 42, 43, 44]
    usual = logits(model, 9, chain(tokens))
    for at in range(1, 5):
        changed = logits(model, 9, chain([*tokens[:at], 99, *tokens[at + 1 :]]))
        assert_array_equal(changed[:at], usual[:at])
        assert (abs(changed[at:5] - usual[at:5]).max(axis=1) > 1e-3).all()


def test_a_packed_request_sees_no_other(model):
    def packed(other):
        requests = jnp.array([[0, 0, 0, 1, 1, 1, -1]])
        return sj.Block.packed(jnp.array([[*other, 60, 61, 62, 0]]), requests)

    usual, block = logits(model, 0, packed([40, 41, 42]))[3:6], packed([90, 91, 92])
    assert_array_equal(logits(model, 0, block)[3:6], usual)
    assert_allclose(usual, logits(model, 0, chain([60, 61, 62]))[:3], atol=1e-3)
    leaky = block.replace(visible=sj.visibility(block.depth, block.depth))
    assert abs(logits(model, 0, leaky)[3:6] - usual).max() > 0.1
