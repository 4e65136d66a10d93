"""The whole round at real sizes, lowered and compiled for chips that this machine need not have."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, use_abstract_mesh

import specjax as sj
from experiments.support.model_configs import LLAMA_1B, LLAMA_8B, LLAMA_70B
from specjax.batch import prefill
from specjax.inputs.chat import ChatOptions
from specjax.inputs.requests import make_requests
from specjax.sampling.settings import shapes_for
from specjax_models.devices.backends import Backend
from specjax_models.devices.mesh import Placement
from tests.kernels.backends import where_it_runs
from tests.mesh.meshes import largest_exchange, mesh_of
from tests.scale.abstract_models import abstract_model, placed
from tests.support.chips import ABSTRACT, devices_of

ROWS, CAPACITY, K = 8, 4096, 4
MEMORY = {"v5e": 16e9, "v5p": 95e9, "v6e": 32e9, "H100": 80e9}  # bytes a chip
TPU, GPU = [pytest.mark.tpu_compile], [pytest.mark.gpu_compile]

# The 8B target and its draft take 18.5 GB, which one v5e chip does not have.
SETUPS = [
    ("pallas-tpu", "v5e:2x2", "1x4", "8B"),
    ("pallas-tpu", "v5p:2x2x1", "1x1", "8B"),
    ("pallas-tpu", "v6e:2x2", "1x1", "8B"),
    ("pallas-tpu", "v5e:4x4", "1x16", "70B"),
    ("pallas-tpu", "v5p:2x2x2", "2x4", "70B"),
    ("pallas-tpu", "v6e:2x4", "1x8", "70B"),
    ("pallas-triton", "H100:1", "1x1", "8B"),
    ("pallas-mosaic-gpu", "H100:8", "2x4", "70B"),
    ("pallas-mosaic-gpu", "H100:1", "1x1", "8B"),
]


def traced_round(kernels, mesh, size):
    """Both models are sharded, unless a chip has room for the whole draft."""

    def model(config, shards):
        placement = Placement(mesh, shards) if mesh.size > 1 else Placement()
        platform = "tpu" if "tpu" in kernels else "cuda"
        return abstract_model(config, Backend(platform, kernels, placement=placement))

    shards = mesh.shape["model"]
    target = model({"8B": LLAMA_8B, "70B": LLAMA_70B}[size], shards)
    decoder = sj.Decoder(target, draft=model(LLAMA_1B, shards if shards > 8 else 1), k=K)
    options = {"k": K, "max_new_tokens": 9, "temperature": 1.0}
    requests = make_requests(target.card, [[1, 2]] * ROWS, options, chat=ChatOptions())
    rows = prefill.lay_out(decoder, requests, CAPACITY, shapes_for(requests, reserve=True))
    decoder = placed(decoder, mesh)
    state = placed(jax.eval_shape(prefill.start, decoder, rows), mesh, "data")
    assert state.cache.keys.dtype == jnp.bfloat16
    return jax.jit(sj.step, donate_argnums=1).trace(decoder, state), state


def bytes_a_chip(array):
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


@pytest.mark.long(keep=0)
@pytest.mark.parametrize(
    ("kernels", "chip", "shape", "size"),
    [
        where_it_runs(*setup, marks=[] if setup[1] == "v5e:4x4" else [pytest.mark.thorough])
        for setup in SETUPS
        if setup[0] == "pallas-tpu"
    ],
)
def test_the_round_lowers_for_tpus(kernels, chip, shape, size):
    kind, sizes = chip.partition(":")[0], tuple(map(int, shape.split("x")))
    axes = (AxisType.Auto,) * 2
    mesh = AbstractMesh(sizes, ("data", "model"), axes, abstract_device=ABSTRACT[kind])
    with use_abstract_mesh(mesh):
        traced, _ = traced_round(kernels, mesh, size)
        program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "verification_attention" in program and "sample_residual" in program


@pytest.mark.long(keep=2)
@pytest.mark.parametrize(
    ("kernels", "chip", "shape", "size"),
    [where_it_runs(*setup, marks=TPU if "tpu" in setup[0] else GPU) for setup in SETUPS],
)
def test_the_round_compiles_fits_and_updates_its_cache_in_place(kernels, chip, shape, size):
    devices = devices_of(chip)
    with jax.default_device(devices[0]):
        traced, state = traced_round(kernels, mesh_of(shape, devices), size)
        program = traced.lower().compile()
    text, memory = program.as_text(), program.memory_analysis()
    assert "verification_attention" in text and "sample_residual" in text
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes
    assert memory.argument_size_in_bytes + fresh < MEMORY[chip.partition(":")[0]]
    assert fresh < bytes_a_chip(state.cache.keys) < memory.alias_size_in_bytes / 2
    assert largest_exchange(text) <= ROWS * (K + 1) * LLAMA_8B["vocab_size"]
