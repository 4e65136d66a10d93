"""This module lowers and compiles programs for chips that this machine need not have.

Lowering needs plain JAX. Compiling needs each chip's compiler: see .ci/compile-kernels.
"""

import functools
import os
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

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
ABSTRACT = {
    "v5e": AbstractDevice("TPU v5 lite", 1, "tpu"),
    "v5p": AbstractDevice("TPU v5", 2, "tpu"),
    "v6e": AbstractDevice("TPU v6 lite", 1, "tpu"),
    "H100": AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu"),
}
TPUS = [
    pytest.param(topology, marks=pytest.mark.tpu_compile)
    for topology in ("v5e:2x2", "v5p:2x2x1", "v6e:2x2")
]


@functools.cache
def devices_of(chip, cuda=0):
    """Returns the devices of a TPU slice such as "v5e:4x4", of "H100", or of a host: "H100:8".

    `cuda` is the major version of a card's driver and runtime, which is otherwise unstated.
    """
    model, _, count = chip.partition(":")
    if model == "H100":
        info = " ".join(f"{field}: {value}" for field, value in H100.items())
        name = f'device_description_str: "{ABSTRACT[model].device_kind}"'
        if cuda:
            info += f' driver_version: "{cuda}.0.0" runtime_version: "{cuda}.0.0"'
            name += f" runtime_version {{ major: {cuda} }}"
        config = f'platform_name: "CUDA" {name} gpu_device_info {{ {info} }}'
        return topologies.get_topology_desc(
            platform="cuda", target_config=config, topology=f"1x1x{count or 1}"
        ).devices
    # libtpu may query a cloud metadata address, so it is loaded only without a network.
    assert os.environ.get("ENABLE_RUNTIME_UPTIME_TELEMETRY") == "0", "use .ci/compile-kernels"
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "use .ci/compile-kernels"
    return topologies.get_topology_desc(chip, "tpu").devices


def lower_for(chip, function, *arguments):
    """Returns the text of the program lowered for a chip. A topology in its name is ignored."""
    device = ABSTRACT[chip.partition(":")[0]]
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(function).trace(*arguments)
        platform = "tpu" if device.platform == "tpu" else "cuda"
        return traced.lower(lowering_platforms=(platform,)).as_text()


def compile_for(chip, function, *arguments):
    """Returns the text of the program compiled for one device of a chip."""
    device = devices_of(chip)[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("chip",)), jax.P())
    shapes = jax.eval_shape(lambda x: x, arguments)  # a controller holds Python numbers
    placed = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), shapes
    )
    with jax.default_device(device):
        return jax.jit(function).lower(*placed).compile().as_text()
