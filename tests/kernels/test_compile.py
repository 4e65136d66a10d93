"""The kernels at real sizes, lowered and compiled for each chip."""

import functools

import jax
import pytest

from specjax_kernels import sample_residual, verification_attention
from tests.chips import ABSTRACT, CHIPS, compile_for, lower_for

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
    "GPT-2's vocabulary": residual(1, 50_257, dense=True),
    "256k tokens": residual(16, 262_144, dense=True),
    "a point mass": residual(11, 128_256, dense=False),
    "three tokens": residual(3, 3, dense=True),
}


def backend_of(chip):
    return "pallas-triton" if chip == "H100" else "pallas-tpu"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("chip", ABSTRACT)
def test_kernels_lower(chip, case):
    kernel, arguments = CASES[case]
    program = lower_for(chip, functools.partial(kernel, backend=backend_of(chip)), *arguments)
    assert "custom_call" in program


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
