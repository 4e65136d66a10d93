"""A pass that is compiled for an H100 copies no weights, in T5 or on a mesh."""

import jax
import jax.numpy as jnp
import pytest

from experiments.support.model_configs import LLAMA_8B
from specjax_models import Backend, Block, Placement
from tests.mesh.meshes import mesh_of
from tests.scale.abstract_models import abstract_model, placed
from tests.support.checkpoints import t5
from tests.support.chips import devices_of

pytestmark = pytest.mark.gpu_compile

WIDTH, KERNELS = LLAMA_8B["hidden_size"], "pallas-triton"
LLAMA = LLAMA_8B | {"num_hidden_layers": 2}
T5_XXL = t5(d_model=WIDTH, d_kv=64, num_heads=64, d_ff=10_240, feed_forward_proj="gated-gelu")
TOKENS = jax.ShapeDtypeStruct((1, 3), jnp.int32)
#: The smallest matrix here is a shard of half of a square one, in int8.
SMALLEST = WIDTH**2 // 2


def temporaries(config, shards, int8):
    mesh = mesh_of(f"1x{shards}", devices_of(f"H100:{shards}"))
    placement = Placement(mesh, shards) if shards > 1 else Placement()
    model = abstract_model(config, Backend("cuda", KERNELS, placement=placement), int8)

    def extend(model, cache, tokens):
        return model.extend(cache, Block.chain(tokens, tokens[:, 0]))

    cache = jax.eval_shape(lambda model: model.empty_cache(1, 128), model)
    with jax.default_device(mesh.devices.flat[0]):
        lowered = jax.jit(extend, donate_argnums=1).lower(*placed((model, cache, TOKENS), mesh))
        return lowered.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.long(keep=2)
@pytest.mark.parametrize(
    ("config", "shards", "int8"),
    [(T5_XXL, 1, False), (LLAMA, 2, True), (LLAMA, 2, False), (T5_XXL, 2, True)],
    ids=["t5", "llama-int8-mesh", "llama-mesh", "t5-int8-mesh"],
)
def test_a_model_needs_less_scratch_than_one_matrix(config, shards, int8):
    assert temporaries(config, shards, int8) < SMALLEST
