import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy.stats import chisquare

from specjax_kernels import blocks, sample_residual
from specjax_kernels.residual import noise
from tests.kernels.backends import KERNELS
from tests.support.tiers import grid

sample = jax.jit(sample_residual, static_argnames="backend")


def keys(count):
    return jax.random.key_data(jax.random.split(jax.random.key(0), count))


def logits(probabilities, rows):
    return jnp.tile(jnp.log(jnp.array([probabilities])), (rows, 1))


def test_the_hash_is_threefry():
    key, count = keys(1), jnp.arange(100, dtype=jnp.uint32)
    expected = threefry_2x32(key[0], jnp.concatenate([count, 0 * count]))[:100]
    words = key.view(jnp.int32)
    actual = noise.threefry((words[:, :1], words[:, 1:]), count.view(jnp.int32)[None])
    np.testing.assert_array_equal(actual[0].view(jnp.uint32), expected)


def test_the_series_is_as_precise_as_log1p():
    x = -np.concatenate([np.geomspace(2.0**-32, 0.5, 5000), 1 - np.geomspace(2.0**-24, 0.8, 5000)])
    x = x.astype(np.float32)
    actual = jax.jit(noise.log1p_by_series)(x)
    np.testing.assert_allclose(actual, np.log1p(np.float64(x)), rtol=2**-22)


@pytest.mark.parametrize(
    ("q", "weight", "mass"),
    [
        ([0.6, 0.3, 0.1, 0.0], 1.0, [0, 0.1, 0.1, 0.1]),
        ([0.6, 0.3, 0.1, 0.0], 0.8, [0, 0.02, 0.06, 0.08]),
        (1, 1.0, [0.3, 0, 0.2, 0.1]),
        (-1, 1.0, [0.3, 0.4, 0.2, 0.1]),
        (None, 1.0, [0.3, 0.4, 0.2, 0.1]),
        ([0.0, 0.0, 0.0, 0.0], 1.0, [0.3, 0.4, 0.2, 0.1]),
        ([0.3, 0.4, 0.2, 0.1], 1.0, [0.3, 0.4, 0.2, 0.1]),  # no residual: p itself
    ],
)
def test_the_reference_follows_the_residual(q, weight, mass):
    draws, mass = 50_000, np.array(mass)
    if q is not None:
        q = logits(q, draws) if isinstance(q, list) else jnp.full(draws, q)
    tokens = sample(keys(draws), logits([0.3, 0.4, 0.2, 0.1], draws), q, weight=weight)
    counts = np.bincount(tokens, minlength=4)
    assert not counts[mass == 0].any()
    assert chisquare(counts[mass > 0], draws * mass[mass > 0] / mass.sum()).pvalue > 1e-3


@pytest.mark.thorough
def test_equal_bfloat16_logits_give_uniform_tokens():
    p = jnp.zeros((2_000, 10_000), jnp.bfloat16)
    sample = jax.jit(sample_residual, compiler_options={"xla_backend_optimization_level": 3})
    tokens = np.concatenate([sample(some, p) for some in keys(10_000).reshape(5, -1, 2)])
    assert chisquare(np.bincount(tokens // 100, minlength=100)).pvalue > 1e-3


SIZES = [pytest.param(*size) for size in [(11, 3), (5, 4_099), (5, 50_257), (1, 262_144)]]


@pytest.mark.long(keep=2)
@pytest.mark.parametrize(
    ("backend", "dense", "batch", "vocab"),
    grid(KERNELS, [True, False], SIZES, quick=lambda *case: case[-1] == 4_099),
)
def test_kernels_give_the_tokens_of_the_reference(backend, dense, batch, vocab):
    rng = np.random.default_rng(vocab)
    p, q = 3 * rng.normal(size=(2, batch, vocab)).astype(np.float32)
    weight = rng.uniform(0.5, 1, batch).astype(np.float32)
    if batch > 1:
        p[1, : vocab - 2] = -np.inf  # whole tiles without mass
        q[2] = -np.inf  # a bonus token
        q[3], weight[3] = p[3], 0.5  # no residual
        p[4] += 1e4
    if not dense:
        q = np.where(np.arange(batch) == 2, -1, p.argmax(axis=1))
    np.testing.assert_array_equal(
        sample(keys(batch), p, q, weight=weight, backend=backend),
        sample(keys(batch), p, q, weight=weight),
    )


@pytest.mark.parametrize("backend", KERNELS)
def test_tokens_at_the_edges_of_tiles_count_once(backend):
    """Such a token has the only residual. Counted twice, it would have none."""
    edges = np.array([0, 127, 128, 171, 172, 255, 256, 299])
    rows, weight = np.arange(len(edges)), 0.5
    p, q = np.full((2, len(edges), 300), -np.inf, np.float32)
    p[rows, edges], p[:, 50] = np.log([0.2, 0.8])
    q[rows, edges], q[:, 50] = np.log([0.095, 0.905])
    with blocks.using("residual", {"tile": 128}):
        tokens = sample(keys(len(edges)), p, q, weight=weight, backend=backend)
    np.testing.assert_array_equal(tokens, edges)


@pytest.mark.parametrize("backend", ["xla", *KERNELS])
def test_equal_point_masses_give_their_token(backend):
    p = logits([0.0, 1.0, 0.0], 2)
    with jax.debug_nans(True):
        assert sample(keys(2), p, p, backend=backend).tolist() == [1, 1]
