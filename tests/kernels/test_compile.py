"""The kernels at real sizes, for chips that this machine need not have.

Lowering needs plain JAX. Compiling needs each chip's compiler: see .ci/compile-kernels.
"""

import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import specjax as sj
from specjax_kernels import sample_residual, verification_attention
from specjax_models import backends
from tests.checkpoints import llama, write

shape = jax.ShapeDtypeStruct

H100 = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
    "registers_per_core_limit": 65_536,
    "registers_per_block_limit": 65_536,
    "shared_memory_per_block": 49_152,
    "shared_memory_per_block_optin": 232_448,
    "shared_memory_per_core": 233_472,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
}


def attention(batch, width, heads, kv_heads, dim, capacity, dtype, window=False, bias=False):
    cache = shape((batch, 4, kv_heads, capacity, dim), dtype)
    queries, visible = shape((batch, width, heads, dim), "float32"), (batch, width, width)
    arguments = (queries, cache, cache, shape((batch,), "int32"), shape(visible, bool))
    starts = shape((batch, width), "int32") if window else None
    biases = shape((1, width, heads, capacity), "float32") if bias else None

    def attend(starts, bias, *arguments, backend):
        options = {"starts": starts, "bias": bias, "backend": backend}
        return verification_attention(*arguments, layer=2, **options)

    return attend, (starts, biases, *arguments)


def residual(batch, vocab, dense):
    p = shape((batch, vocab), "float32")
    return sample_residual, (
        shape((batch, 2), "uint32"),
        p,
        p if dense else shape((batch,), "int32"),
    )


CASES = {
    "Llama 3 8B, k = 4": attention(8, 5, 32, 8, 128, 4096, "bfloat16"),
    "Llama 3 8B, prefill": attention(1, 256, 32, 8, 128, 8192, "bfloat16"),
    "SmolLM2 1.7B, plain": attention(1, 1, 32, 32, 64, 256, "bfloat16"),
    "SmolLM2 360M, a tree": attention(3, 41, 15, 5, 64, 2048, "bfloat16"),
    "GPT-2 in float32": attention(2, 8, 12, 12, 64, 1024, "float32"),
    "wide heads in float32": attention(1, 256, 8, 2, 256, 1024, "float32"),
    "odd attention": attention(3, 5, 6, 2, 10, 601, "float32"),
    "Mistral 7B, k = 4": attention(8, 5, 32, 8, 128, 8192, "bfloat16", window=True),
    "Gemma 3 4B, prefill": attention(1, 256, 8, 4, 256, 4096, "bfloat16", window=True),
    "T5's encoder": attention(2, 256, 12, 12, 64, 1024, "float32", bias=True),
    "T5's decoder": attention(8, 5, 64, 64, 64, 256, "bfloat16", window=True, bias=True),
    "odd window and bias": attention(3, 5, 6, 2, 10, 601, "float32", window=True, bias=True),
    "GPT-2's vocabulary": residual(1, 50_257, dense=True),
    "256k tokens": residual(16, 262_144, dense=True),
    "a point mass": residual(11, 128_256, dense=False),
    "three tokens": residual(3, 3, dense=True),
}
CHIPS = [
    pytest.param("v5e:2x2", marks=pytest.mark.tpu_compile),
    pytest.param("v6e:2x2", marks=pytest.mark.tpu_compile),
    pytest.param("H100", marks=pytest.mark.gpu_compile),
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("backend", "platform", "device"),
    [
        ("pallas-tpu", "tpu", AbstractDevice("TPU v5 lite", 1, "tpu")),
        ("pallas-triton", "cuda", AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu")),
    ],
)
def test_kernels_lower(case, backend, platform, device):
    kernel, arguments = CASES[case]
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(functools.partial(kernel, backend=backend)).trace(*arguments)
        assert "custom_call" in traced.lower(lowering_platforms=(platform,)).as_text()


@functools.cache
def device_of(chip):
    if chip == "H100":
        info = " ".join(f"{field}: {value}" for field, value in H100.items())
        name = 'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
        config = f"{name} gpu_device_info {{ {info} }}"
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=config, topology="1x1x1"
        )
    else:
        # libtpu may query a cloud metadata address, so it is loaded only without a network.
        assert os.environ.get("ENABLE_RUNTIME_UPTIME_TELEMETRY") == "0", "use .ci/compile-kernels"
        assert not Path("/proc/net/route").read_text().splitlines()[1:], "use .ci/compile-kernels"
        topology = topologies.get_topology_desc(chip, "tpu")
    return topology.devices[0]


def compile_for(chip, function, *arguments):
    device = device_of(chip)
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("chip",)), jax.P())
    shapes = jax.eval_shape(lambda x: x, arguments)  # a controller holds Python numbers
    placed = jax.tree.map(lambda a: shape(a.shape, a.dtype, sharding=sharding), shapes)
    with jax.default_device(device):
        return jax.jit(function).lower(*placed).compile().as_text()


def backend_of(chip):
    return "pallas-triton" if chip == "H100" else "pallas-tpu"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("chip", CHIPS)
def test_kernels_compile(chip, case):
    kernel, arguments = CASES[case]
    program = compile_for(chip, functools.partial(kernel, backend=backend_of(chip)), *arguments)
    assert "custom-call" in program


@pytest.mark.parametrize("chip", CHIPS)
def test_the_compiler_refuses_a_kernel_that_does_not_fit(chip, monkeypatch):
    monkeypatch.setattr("specjax_kernels.attention.tpu.MAX_SLOTS", 2**14)
    monkeypatch.setattr("specjax_kernels.attention.triton.BLOCK_BYTES", 2**20)
    kernel, arguments = attention(1, 1, 1, 1, 256, 2**15, "float32")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?i)vmem|shared memory"):
        compile_for(chip, functools.partial(kernel, backend=backend_of(chip)), *arguments)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_whole_round_compiles_with_both_kernels(chip, tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "_platform", lambda: "cuda" if chip == "H100" else "tpu")
    folder = write(tmp_path, llama(hidden_size=384, intermediate_size=1024, vocab_size=49_152))
    target, draft = sj.load(folder, dtype="bfloat16"), sj.load(folder, quantize="int8")
    assert target.backend.name == backend_of(chip)
    decoder = sj.Decoder(target, draft=draft)
    with jax.default_device(device_of(chip)):
        state = jax.eval_shape(lambda: sj.init(decoder, [[1], [2]], jax.random.key(0)))
    assert state.cache.keys.dtype == jnp.bfloat16
    program = compile_for(chip, sj.step, decoder, state)
    assert "verification_attention" in program and "sample_residual" in program
