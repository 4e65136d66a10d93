"""Gemma 4's heads of 256 and 512 compile for an H100, and lower for a TPU."""

import jax
import jax.numpy as jnp
import pytest

from specjax_models import Backend, Block
from tests.scale.abstract_models import abstract_model
from tests.support.checkpoints import FULL, SLIDING
from tests.support.chips import compile_for, lower_for

#: The widths of a small Gemma 4, with one layer of each kind.
SMALL = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}


def a_pass(backend, width):
    """Returns a function that reads a block and commits a path, and the shapes of its arguments."""

    def read(model, cache, tokens):
        features, cache = model.extend(cache, Block.chain(tokens, tokens[:, 0]))
        return features, model.commit(cache, tokens[:, 0], tokens[:, :4])

    model = abstract_model(SMALL, backend)
    cache = jax.eval_shape(lambda model: model.empty_cache(1, 4096).limited(256), model)
    return read, model, cache, jax.ShapeDtypeStruct((1, width), jnp.int32)


@pytest.mark.gpu_compile
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("width", [256, 5])
def test_triton_takes_the_heads_that_are_too_wide_for_mosaic(width):
    backend = Backend("cuda", "pallas-mosaic-gpu", fallback="pallas-triton")
    compiled = compile_for("H100", *a_pass(backend, width))
    assert "mosaic_gpu" in compiled and "triton" in compiled


@pytest.mark.thorough
def test_a_pass_lowers_for_a_tpu():
    assert "tpu_custom_call" in lower_for("v5e", *a_pass(Backend("tpu", "pallas-tpu"), 5))
