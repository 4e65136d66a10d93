"""The kernels at real sizes, lowered and compiled for each chip."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

from specjax_kernels import blocks, compact, sample_residual, store, verification_attention
from specjax_kernels.attention import tpu
from tests.kernels.backends import where_it_runs
from tests.support.chips import TPUS, compile_for, lower_for
from tests.support.tiers import grid, thorough

shape = jax.ShapeDtypeStruct


def attention(
    batch,
    width,
    heads,
    kv_heads,
    dim,
    capacity,
    dtype,
    window=False,
    bias=False,
    ring=False,
    sinks=False,
):
    cache = shape((batch, 4, kv_heads, capacity, dim), dtype)
    queries, visible = shape((batch, width, heads, dim), "float32"), (batch, width, width)
    arguments = (queries, cache, cache, shape((batch,), "int32"), shape(visible, bool))
    starts = shape((batch, width), "int32") if window else None
    biases = shape((1, width, heads, capacity), "float32") if bias else None

    def attend(starts, learned, *arguments, backend):
        options = {"starts": starts, "ring": ring, "dtype": dtype, "backend": backend}
        return verification_attention(*arguments, layer=2, **learned, **options)

    learned = {"bias": biases, "sinks": shape((heads,), "float32") if sinks else None}
    return attend, (starts, learned, *arguments)


def writing(batch, width, kv_heads, dim, capacity, dtype):
    cache = shape((batch, 4, kv_heads, capacity, dim), dtype)
    new = shape((batch, width, kv_heads, dim), "float32")
    return cache, cache, shape((batch,), "int32"), new, shape((batch, width), bool)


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
    "one K/V head of Llama 3 70B": attention(1, 5, 8, 1, 128, 8192, "bfloat16"),
    "one K/V head, window and bias": attention(1, 5, 4, 1, 256, 4104, "bfloat16", True, True),
    "a ring": attention(2, 5, 8, 4, 256, 1280, "bfloat16", window=True, ring=True),
    "gpt-oss, k = 4": attention(1, 5, 64, 8, 64, 4096, "bfloat16", sinks=True),
    "gpt-oss, a ring": attention(64, 5, 64, 8, 64, 256, "bfloat16", True, ring=True, sinks=True),
    "Qwen3.5 4B, a tree": attention(1, 17, 16, 4, 256, 4096, "bfloat16"),
    "Gemma 4, a global layer": attention(1, 5, 16, 1, 512, 4096, "bfloat16"),
    "Gemma 4, its prefill": attention(1, 256, 16, 2, 512, 4096, "bfloat16"),
    "Gemma 4 in float32": attention(1, 256, 16, 2, 512, 4096, "float32"),
    "Llama 3.2 1B, 256 rows": attention(256, 1, 32, 8, 64, 1024, "bfloat16"),
    "a short cache": attention(2, 5, 4, 2, 64, 24, "bfloat16"),
    "GPT-2's vocabulary": residual(1, 50_257, dense=True),
    "256k tokens": residual(16, 262_144, dense=True),
    "a point mass": residual(11, 128_256, dense=False),
    "three tokens": residual(3, 3, dense=True),
}
WRITES = {  # the arguments of `writing`, and whether the cache is a ring
    "Llama 3 8B, k = 4": (8, 5, 8, 128, 4096, "bfloat16", False),
    "SmolLM2 360M, plain": (1, 1, 5, 64, 2056, "bfloat16", False),
    "Gemma 3 1B, prefill into a ring": (2, 256, 1, 256, 768, "bfloat16", True),
}
NOT_FOR_MOSAIC = {
    name
    for name, (kernel, arguments) in CASES.items()
    if kernel is not sample_residual
    and (arguments[3].dtype == "float32" or arguments[3].shape[-1] > 256)
}


def targets(tpus, gpu_marks=()):
    """Returns back ends and chips, as the first two parameters of a test."""
    return [
        *(pytest.param("pallas-tpu", *chip.values, marks=chip.marks) for chip in tpus),
        *(where_it_runs(name, "H100", marks=gpu_marks) for name in GPU_KERNELS),
    ]


def with_cases(targets, quick=lambda *_: True):
    """Returns each target with each case that its back end can serve."""
    pairs = grid(targets, CASES, quick=quick)
    return [
        p for p in pairs if p.values[0] != "pallas-mosaic-gpu" or p.values[2] not in NOT_FOR_MOSAIC
    ]


def is_quick(_, chip, case):
    return chip in ("v5p", "H100") and case in ("Llama 3 8B, k = 4", "T5's decoder", "256k tokens")


GPU_KERNELS = ("pallas-triton", "pallas-mosaic-gpu")
LOWERED = targets(pytest.param(chip) for chip in ("v5e", "v5p", "v6e"))
COMPILED = targets(TPUS, [pytest.mark.gpu_compile])
CALL_TARGETS = {
    "pallas-tpu": "tpu_custom_call",
    "pallas-triton": "triton",
    "pallas-mosaic-gpu": "mosaic_gpu",
}
OVERSIZED = {
    "pallas-tpu": ({"slots": 2**16}, "float32"),
    "pallas-triton": ({"block_bytes": 2**20}, "float32"),
    "pallas-mosaic-gpu": ({"stages": 4}, "bfloat16"),
}


def calls_in(program, backend):
    return re.findall(rf"custom_call @\S*{CALL_TARGETS[backend]}.*", program)


@pytest.mark.long(keep=14)
@pytest.mark.parametrize(("backend", "chip", "case"), with_cases(LOWERED, is_quick))
def test_kernels_lower_to_their_own_calls_and_get_the_cache_uncut(backend, chip, case):
    kernel, arguments = CASES[case]
    program = lower_for(chip, functools.partial(kernel, backend=backend), *arguments)
    calls = calls_in(program, backend)
    # Sampling makes two passes. On a GPU, attention with splits has a second kernel to merge them.
    may_merge = backend in GPU_KERNELS
    assert len(calls) in ({2} if kernel is sample_residual else {1, 1 + may_merge})
    assert "stablehlo.dot_general" not in program  # no product is left to XLA
    if kernel is not sample_residual:
        cache = "tensor<{}x{}x{}x{}x{}x".format(*arguments[3].shape)
        assert calls[0].rpartition(" : ")[2].partition("->")[0].count(cache) == 2


@pytest.mark.long(keep=11)
@pytest.mark.parametrize(("backend", "chip", "case"), with_cases(COMPILED))
def test_kernels_compile(backend, chip, case):
    kernel, arguments = CASES[case]
    program = compile_for(chip, functools.partial(kernel, backend=backend), *arguments)
    assert re.search(rf'custom_call_target="[^"]*{CALL_TARGETS[backend]}', program)


@pytest.mark.parametrize(("backend", "chip"), COMPILED)
def test_the_compiler_refuses_a_kernel_that_does_not_fit(backend, chip):
    sizes, dtype = OVERSIZED[backend]
    kernel, arguments = attention(1, 1, 1, 1, 256, 2**16, dtype)
    refusal = pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"(?i)vmem|shared mem")
    with blocks.using("attention", sizes), refusal:
        compile_for(chip, functools.partial(kernel, backend=backend), *arguments)


@pytest.mark.parametrize(
    ("chip", "kv_heads", "splits"), [("v5p", 1, 2), ("v5p", 2, 1), ("v5e", 1, 1), ("v6e", 1, 1)]
)
def test_a_tpu_splits_the_cache_only_if_a_core_would_idle(chip, kv_heads, splits):
    kernel, arguments = attention(1, 5, 8 * kv_heads, kv_heads, 128, 8192, "bfloat16")
    program = lower_for(chip, functools.partial(kernel, backend="pallas-tpu"), *arguments)
    results = calls_in(program, "pallas-tpu")[0].rpartition("->")[2]
    assert f"tensor<{splits}x{kv_heads}x48x128xf32>" in results
    assert results.count("tensor") == (3 if splits > 1 else 1)


@pytest.mark.parametrize("capacity", [2048, 32_768])
def test_a_tpu_takes_one_step_for_each_live_block_of_all_heads(capacity, monkeypatch):
    grids = []

    def record(_, *, out_shape, grid_spec, **__):
        grids.append(tuple(map(int, grid_spec.grid)))
        return lambda *_: [jnp.zeros(each.shape) for each in out_shape]

    monkeypatch.setattr(tpu.pl, "pallas_call", record)
    cache = jnp.zeros((3, 1, 8, capacity, 8), jnp.bfloat16)
    visible = jnp.array([True, False, True]).reshape(3, 1, 1)
    rows = (jnp.zeros((3, 1, 8, 8)), cache, cache, jnp.array([1030, 0, 7]), visible, jnp.int32(0))
    tpu.attend(*rows, None, None, None, ring=False, dtype="float32", interpret=False)
    assert grids == [(1, 1, 1, 3 + 0 + 1)]  # in blocks of 512


@pytest.mark.parametrize("backend", [where_it_runs(name) for name in GPU_KERNELS])
@pytest.mark.parametrize(("width", "capacity"), [(9, 2048), thorough(1, 256), thorough(17, 1024)])
def test_partial_results_take_under_half_of_the_cache(backend, width, capacity):
    kernel, arguments = attention(1, width, 32, 8, 128, capacity, "bfloat16")
    program = lower_for("H100", functools.partial(kernel, backend=backend), *arguments)
    attend, _merge = calls_in(program, backend)
    shapes = re.findall(r"tensor<([\dx]+)xf32>", attend.rpartition("->")[2])
    written = sum(4 * math.prod(map(int, each.split("x"))) for each in shapes)
    assert 0 < written < (2 * 8 * capacity * 128 * 2) / 2


@pytest.mark.parametrize(("backend", "chip"), targets([pytest.param("v5e")]))
def test_all_layers_share_one_lowering_of_each_kernel(backend, chip):
    def layers(count, keys, values, lengths, new, live):
        x, visible = new, live[:, :, None]
        for layer in range(count):
            options = {"layer": layer, "backend": backend}
            keys, values = store(keys, values, lengths, x, x, live, **options)
            x = verification_attention(x, keys, values, lengths, visible, **options)
        return x

    arguments = writing(1, 1, 2, 64, 256, "bfloat16")
    one, four = (lower_for(chip, functools.partial(layers, n), *arguments) for n in (1, 4))
    assert len(calls_in(four, backend)) == len(calls_in(one, backend)) > 1


def write_and_compact(keys, values, lengths, new, live, *, ring, backend):
    cache = store(keys, values, lengths, new, new, live, layer=2, ring=ring, backend=backend)
    return compact(*cache, lengths, live[:, :4].astype("int32"), ring=ring, backend=backend)


@pytest.mark.long(keep=6)
@pytest.mark.parametrize(
    ("backend", "chip", "case"),
    grid(LOWERED, WRITES, quick=lambda _, chip, case: is_quick(_, chip, case)),
)
def test_writes_lower_to_kernels_that_alias_the_cache(backend, chip, case):
    *sizes, ring = WRITES[case]
    write = functools.partial(write_and_compact, ring=ring, backend=backend)
    program = lower_for(chip, write, *writing(*sizes))
    assert "stablehlo.scatter" not in program
    assert [call.count("output_operand_alias<") for call in calls_in(program, backend)] == [2, 2]


@pytest.mark.long(keep=4)
@pytest.mark.parametrize(("backend", "chip", "case"), grid(COMPILED, WRITES, quick=lambda *_: True))
def test_writes_compile(backend, chip, case):
    *sizes, ring = WRITES[case]
    write = functools.partial(write_and_compact, ring=ring, backend=backend)
    program = compile_for(chip, write, *writing(*sizes))
    assert len(re.findall(rf'custom_call_target="[^"]*{CALL_TARGETS[backend]}', program)) == 2
