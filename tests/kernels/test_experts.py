"""`expert_matmul` against a loop in float64, on every back end, and compiled at real sizes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax_kernels import expert_matmul
from specjax_kernels.experts.tiles import tiles_of
from tests.kernels.backends import FLOAT32
from tests.support.chips import TPUS, compile_for, lower_for
from tests.support.tiers import grid

BACKENDS = ["xla", *FLOAT32]
#: Tokens, choices, vectors for each token, experts, outputs, inputs and the weights' dtype.
CASES = {
    "block": (5, 3, 1, 20, 37, 70, "bfloat16"),
    "prefill": (70, 3, 3, 7, 20, 9, "float32"),
    "token": (1, 2, 2, 6, 70, 64, "int8"),
    "crowd": (19, 2, 1, 5, 8, 130, "float32"),
    "wide": (3, 1, 1, 3, 200, 4100, "int8"),
}
#: Tokens, choices, experts, outputs, inputs, and the dtypes of the tokens and of the weights.
PRODUCTS = {
    "Qwen3-30B-A3B, k = 4": (5, 8, 128, 1536, 2048, "bfloat16", "bfloat16"),
    "gpt-oss, prefill": (256, 4, 32, 5760, 2880, "bfloat16", "bfloat16"),
    "Qwen3-Next, 64 rows in int8": (64, 10, 512, 2048, 512, "bfloat16", "int8"),
    "odd sizes in float32": (3, 3, 5, 37, 70, "float32", "float32"),
}


def choices_of(rng, tokens, choices, experts):
    """Uneven choices that leave out the first expert, with padding after the first token."""
    scores = rng.gumbel(size=(tokens, experts - 1)) + np.linspace(0, 3, experts - 1)
    chosen = 1 + np.argsort(-scores, axis=1)[:, :choices].astype("int32")
    chosen[1::4] = -1
    return chosen


def drawn(tokens, choices, vectors, experts, outputs, inputs, dtype):
    """Arguments in which everything that may not be read is NaN, and the result for layer 1."""
    rng = np.random.default_rng(0)
    chosen = choices_of(rng, tokens, choices, experts)
    x = (rng.standard_normal((tokens, vectors, inputs)) / inputs**0.5).astype("float32")
    weights = (3 * rng.standard_normal((2, experts, outputs, inputs))).astype(jnp.dtype(dtype))
    expected = np.zeros((tokens, choices, outputs))
    for t, j in np.argwhere(chosen >= 0):
        expected[t, j] = weights[1, chosen[t, j]].astype("float64") @ x[t, j % vectors]
    x[1::4] = np.nan
    if dtype != "int8":
        weights[0] = weights[1, np.setdiff1d(range(experts), chosen)] = np.nan
    return (jnp.array(x), jnp.array(chosen), jnp.array(weights)), expected


@pytest.mark.long(keep=4)
@pytest.mark.parametrize(
    ("case", "backend"), grid(CASES, BACKENDS, quick=lambda case, _: case == "block")
)
def test_each_pair_gets_its_experts_product_and_nothing_else_counts(case, backend):
    arguments, expected = drawn(*CASES[case])
    found = expert_matmul(*arguments, layer=1, backend=backend)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.long(keep=1)
@pytest.mark.parametrize(("backend",), grid(BACKENDS, quick=lambda backend: backend == "xla"))
def test_a_pass_of_padding_alone_gives_zeros(backend):
    (x, chosen, weights), _ = drawn(*CASES["block"])
    assert not expert_matmul(x, jnp.full_like(chosen, -1), weights, layer=1, backend=backend).any()


def test_the_tiles_hold_every_pair_once_and_no_unchosen_expert():
    rng, experts, rows = np.random.default_rng(1), 9, 4
    tiled = jax.jit(functools.partial(tiles_of, experts=experts, rows=rows))
    spread = np.arange(26, dtype="int32").reshape(13, 2) % experts
    crowded = np.tile(np.int32([8, 0]), (13, 1))
    for chosen in [spread, crowded, *(choices_of(rng, 13, 2, experts) for _ in range(100))]:
        (used, owners, pairs, places), flat = jax.device_get(tiled(chosen)), chosen.reshape(-1)
        live = np.flatnonzero(flat >= 0)
        assert sorted(pairs[pairs >= 0]) == list(live)
        assert (pairs.reshape(-1)[places.reshape(-1)[live]] == live).all()
        assert (flat[pairs] == owners[:, None])[pairs >= 0].all()
        assert used == np.ceil(np.bincount(flat[live]) / rows).sum() and (pairs[used:] < 0).all()


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("backend", ["xla", "pallas-triton-interpret"])
def test_the_gradients_are_those_of_a_gather(backend):
    (x, chosen, weights), expected = drawn(*CASES["crowd"])

    def gathered(x, weights):
        y = jnp.einsum("ti,tjoi->tjo", x[:, 0], weights[1, chosen], precision="highest")
        return jnp.sum(y * (chosen[..., None] >= 0) * expected)

    def grouped(x, weights):
        return jnp.sum(expert_matmul(x, chosen, weights, layer=1, backend=backend) * expected)

    found = jax.jit(jax.grad(grouped, (0, 1)))(x, weights)
    wanted = jax.jit(jax.grad(gathered, (0, 1)))(jnp.nan_to_num(x), jnp.nan_to_num(weights))
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_plain_jax_widens_no_more_than_an_expert_at_a_time(dtype):
    shapes = [((5, 1, 256), "float32"), ((5, 2), "int32"), ((2, 64, 256, 256), dtype)]
    lowered = jax.jit(expert_matmul).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * (4 * 256 * 256)


def test_mosaic_gpu_is_refused():
    with pytest.raises(ValueError, match="has no expert_matmul; use pallas-triton"):
        expert_matmul(*drawn(*CASES["token"])[0], backend="pallas-mosaic-gpu")


def product(name, backend):
    tokens, choices, experts, outputs, inputs, operand, stored = PRODUCTS[name]
    shapes = [(tokens, 1, inputs), (tokens, choices), (1, experts, outputs, inputs)]
    arguments = map(jax.ShapeDtypeStruct, shapes, [operand, "int32", stored])
    return lambda *arguments: expert_matmul(*arguments, backend=backend), *arguments


@pytest.mark.long(keep=2)
@pytest.mark.parametrize(
    ("name", "chip"), grid(PRODUCTS, ["v5e", "H100"], quick=lambda name, _: "k = 4" in name)
)
def test_the_product_lowers(name, chip):
    backend = "pallas-triton" if chip == "H100" else "pallas-tpu"
    assert re.search(r"custom_call.*expert_matmul", lower_for(chip, *product(name, backend)))


@pytest.mark.long(keep=2)
@pytest.mark.parametrize("chip", [*TPUS, pytest.param("H100", marks=pytest.mark.gpu_compile)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_product_compiles(name, chip):
    backend = "pallas-triton" if chip == "H100" else "pallas-tpu"
    assert "expert_matmul" in compile_for(chip, *product(name, backend))
