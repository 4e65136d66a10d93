"""The memory and the compiled round of a hybrid with the shapes of Qwen3.5-4B."""

import jax
import numpy as np
import pytest

import specjax as sj
from experiments.support.model_configs import QWEN3_5_4B
from specjax.batch import prefill
from specjax.batch.loop import AcceptanceLog, loop
from specjax_models import Backend
from specjax_models.contract.cache import bytes_of
from tests.scale.abstract_models import abstract_model
from tests.scale.count import Case, compile_for_h100
from tests.scale.hlo import Program
from tests.support.chips import lower_for

BLOCK = 16
CPU, GPU, TPU = (
    Backend("cpu", "xla"),
    Backend("cuda", "pallas-triton"),
    Backend("tpu", "pallas-tpu"),
)


def first_state(backend, layers=32, batch=1):
    """Returns a decoder that verifies blocks of 16, and the shapes of its state after a prefill."""
    target = abstract_model(QWEN3_5_4B | {"num_hidden_layers": layers}, backend)
    decoder = sj.Decoder(target, draft=sj.drafters.Lookup(), k=BLOCK - 1)
    return decoder, jax.eval_shape(prefill.start, decoder, Case(batch=batch).rows(decoder))


@pytest.mark.parametrize(
    "backend", [CPU, pytest.param(GPU, marks=pytest.mark.thorough)], ids=["cpu", "gpu"]
)
def test_the_recurrent_cache_for_a_block_of_16_takes_little_more_than_its_state(backend):
    cache = first_state(backend)[1].cache.part("recurrent")
    assert cache.updates.shape[2] >= BLOCK
    assert bytes_of(cache.state) == 24 * 32 * 128 * 128 * 4
    assert bytes_of(cache) < 1.6 * bytes_of(cache.state)


@pytest.mark.thorough
def test_a_round_lowers_for_a_tpu():
    text = lower_for("v5e", sj.step, *first_state(TPU, layers=4))
    assert "tpu_custom_call" in text and "x32x128x128xf32>" in text


@pytest.mark.gpu_compile
def test_the_loop_for_an_h100_copies_no_weight_no_state_and_no_factors():
    decoder, state = first_state(GPU, layers=4, batch=2)
    compiled = compile_for_h100(loop, decoder, state, AcceptanceLog(), np.int32(0), np.int32(0))
    launches, cache = list(Program(compiled.as_text()).everything()), state.cache.part("recurrent")

    def writing(sizes):
        return [each for each in launches if any(array.size in sizes for array in each.outputs)]

    matrices = {x.size for x in jax.tree.leaves(decoder.target) if x.size > 2560**2}
    assert len(matrices) == 6
    assert writing(matrices) == []
    of_a_layer = cache.state.size // cache.state.shape[1]
    (commit,) = writing({cache.state.size, of_a_layer})
    assert commit.updates_in_place
    factors = writing({cache.inputs.size, cache.keys.size, cache.updates.size})
    assert factors and not any(each.codes & {"copy", "transpose"} for each in factors)
