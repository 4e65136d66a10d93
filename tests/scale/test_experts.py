"""What the compilers make of a mixture of experts, for the shapes of Qwen3-30B-A3B."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest

import specjax as sj
from experiments.support.model_configs import QWEN3_30B_A3B
from specjax.batch import prefill
from specjax_models import Backend, Block, Placement
from specjax_models.devices.costs import Work
from tests.mesh.meshes import mesh_of
from tests.scale.abstract_models import abstract_model, gpu_model, placed
from tests.scale.count import DRAFTS, Case, Loop
from tests.support.chips import devices_of, lower_for

LAYERS = 2
CONFIG = QWEN3_30B_A3B | {"num_hidden_layers": LAYERS}
ONE_TOKENS_EXPERTS = 8 * 2048 * 768  # the bytes of their smaller matrices, in int8


@dataclasses.dataclass(frozen=True)
class Mixture(Case):
    @property
    def decoder(self):
        target = gpu_model(CONFIG | {"num_hidden_layers": self.layers}, self.kernels, self.int8)
        return sj.Decoder(target, draft=sj.drafters.Lookup(), k=DRAFTS)


@pytest.mark.gpu_compile
@pytest.mark.long(keep=1)
@pytest.mark.parametrize(
    ("kernels", "int8"), [("pallas-mosaic-gpu", False), ("pallas-triton", True)]
)
def test_the_loop_for_an_h100_neither_copies_nor_gathers_a_weight(kernels, int8):
    found = Loop(Mixture(layers=LAYERS, kernels=kernels, int8=int8))
    assert found.weight_copies() == found.cache_copies() == []
    readers = [
        each
        for each in found.round.launches
        if any(array.size >= 128 * 2048 * 768 and 128 in array.shape for array in each.inputs)
    ]
    assert len(readers) == 2 * LAYERS
    assert all("expert_matmul" in each.attributes for each in readers)


@pytest.mark.gpu_compile
@pytest.mark.long(keep=1)
@pytest.mark.parametrize(("shards", "width"), [(4, 5), (1, 80)])
def test_a_pass_needs_less_scratch_than_one_tokens_experts(shards, width):
    mesh = mesh_of(f"1x{shards}", devices_of(f"H100:{shards}"))
    placement = Placement(mesh, shards) if shards > 1 else Placement()
    model = abstract_model(CONFIG, Backend("cuda", "pallas-triton", placement=placement))

    def extend(model, cache, tokens):
        return model.extend(cache, Block.chain(tokens, tokens[:, 0]))

    cache = jax.eval_shape(lambda model: model.empty_cache(1, 128), model)
    arguments = placed((model, cache, jax.ShapeDtypeStruct((1, width), jnp.int32)), mesh)
    with jax.default_device(mesh.devices.flat[0]):
        memory = jax.jit(extend, donate_argnums=1).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < ONE_TOKENS_EXPERTS
    assert memory.argument_size_in_bytes < 1.01 * Work.dense(model).size


@pytest.mark.thorough
def test_a_step_lowers_for_a_tpu():
    model = abstract_model(CONFIG, Backend("tpu", "pallas-tpu"))
    decoder = sj.Decoder(model, draft=sj.drafters.Lookup(), k=DRAFTS)
    state = jax.eval_shape(prefill.start, decoder, Case().rows(decoder))
    text = lower_for("v5p", sj.step, decoder, state)
    assert re.search(r"tpu_custom_call.*expert_matmul", text)
