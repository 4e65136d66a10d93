"""The kernels at real sizes, lowered and compiled for each chip."""

import functools
import re

import jax
import pytest

from specjax_kernels import blocks, sample_residual, verification_attention
from tests.kernels.backends import where_it_runs
from tests.support.chips import TPUS, compile_for, lower_for
from tests.support.tiers import grid

shape = jax.ShapeDtypeStruct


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
    "one K/V head of Llama 3 70B": attention(1, 5, 8, 1, 128, 8192, "bfloat16"),
    "one K/V head, window and bias": attention(1, 5, 4, 1, 256, 4104, "bfloat16", True, True),
    "a short cache": attention(2, 5, 4, 2, 64, 24, "bfloat16"),
    "GPT-2's vocabulary": residual(1, 50_257, dense=True),
    "256k tokens": residual(16, 262_144, dense=True),
    "a point mass": residual(11, 128_256, dense=False),
    "three tokens": residual(3, 3, dense=True),
}
IN_FLOAT32 = {  # which Mosaic GPU refuses
    name
    for name, (kernel, arguments) in CASES.items()
    if kernel is not sample_residual and arguments[3].dtype == "float32"
}


def targets(tpus, gpu_marks=()):
    """Returns back ends and chips, as the first two parameters of a test."""
    return [
        *(pytest.param("pallas-tpu", *tpu.values, marks=tpu.marks) for tpu in tpus),
        *(where_it_runs(name, "H100", marks=gpu_marks) for name in GPU_KERNELS),
    ]


def with_cases(targets, quick=lambda *_: True):
    """Returns each target with each case that its back end can serve."""
    pairs = grid(targets, CASES, quick=quick)
    return [p for p in pairs if p.values[0] != "pallas-mosaic-gpu" or p.values[2] not in IN_FLOAT32]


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


@pytest.mark.long(keep=14)
@pytest.mark.parametrize(("backend", "chip", "case"), with_cases(LOWERED, is_quick))
def test_kernels_lower_to_their_own_calls_and_get_the_cache_uncut(backend, chip, case):
    kernel, arguments = CASES[case]
    program = lower_for(chip, functools.partial(kernel, backend=backend), *arguments)
    calls = re.findall(rf"custom_call @\S*{CALL_TARGETS[backend]}.*", program)
    assert len(calls) == (2 if kernel is sample_residual else 1)  # sampling makes two passes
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
    ("chip", "batch", "splits"), [("v5p", 1, 2), ("v5p", 2, 1), ("v5e", 1, 1), ("v6e", 1, 1)]
)
def test_a_tpu_splits_the_cache_only_if_a_core_would_idle(chip, batch, splits):
    kernel, arguments = attention(batch, 5, 8, 1, 128, 8192, "bfloat16")
    program = lower_for(chip, functools.partial(kernel, backend="pallas-tpu"), *arguments)
    (call,) = (line for line in program.splitlines() if "tpu_custom_call" in line)
    results = call.rpartition("->")[2]
    assert f"tensor<{batch * splits}x1x48x128xf32>" in results
    assert results.count("tensor") == (3 if splits > 1 else 1)
