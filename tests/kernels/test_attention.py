import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax_kernels import verification_attention
from tests import hardware
from tests.trees import ancestry, random_parents

BACKENDS = ["xla", "pallas-tpu-interpret", "pallas-triton-interpret", *hardware.KERNELS]
LAYER = 1


def make_case(lengths, width, heads, kv_heads, dim, capacity, tree=False, earlier=0):
    """Random inputs, with NaN in every slot and layer that no query may read."""
    rng = np.random.default_rng(0)
    batch, span = len(lengths), earlier + width
    queries = rng.normal(size=(batch, width, heads, dim)).astype(np.float32) * dim**-0.5
    keys, values = np.full((2, batch, 2, kv_heads, capacity, dim), np.nan, np.float32)
    visible = np.zeros((batch, width, span), bool)
    for row, length in enumerate(lengths):
        parents = random_parents(rng, span) if tree else np.arange(span) - 1
        live = width - row % width  # later rows end in padding, which sees no provisional slot
        visible[row, :live] = ancestry(parents)[earlier : earlier + live]
        end = length + earlier + live
        for cache in (keys, values):
            cache[row, LAYER, :, :end] = rng.normal(size=(kv_heads, end, dim))
    return queries.astype(np.float32), keys, values, np.array(lengths, np.int32), visible


def narrow(inputs, window, bias_rows):
    """A window that moves with the query, and biases. The slots before the window become NaN."""
    queries, keys, values, lengths, _ = inputs
    starts = lengths[:, None] + np.arange(queries.shape[1], dtype=np.int32)[::-1] - window
    for row, start in enumerate(np.clip(starts.min(axis=1), 0, lengths)):
        keys[row, :, :, :start] = values[row, :, :, :start] = np.nan
    shape = (bias_rows, *queries.shape[1:3], keys.shape[3])
    bias = np.random.default_rng(1).normal(size=shape).astype(np.float32) if bias_rows else None
    return {"starts": starts, "bias": bias}


def one_query_at_a_time(queries, keys, values, lengths, visible, starts=None, bias=None):
    output = np.zeros(queries.shape)
    group = queries.shape[2] // keys.shape[2]
    for row, i, head in np.ndindex(queries.shape[:3]):
        first = 0 if starts is None else max(0, starts[row, i])
        slots = [*range(first, lengths[row]), *(lengths[row] + np.flatnonzero(visible[row, i]))]
        if slots:
            k, v = (np.float64(cache[row, LAYER, head // group, slots]) for cache in (keys, values))
            added = 0 if bias is None else bias[row % len(bias), i, head, slots]
            weights = np.exp(k @ np.float64(queries[row, i, head]) + added)
            output[row, i, head] = weights @ v / weights.sum()
    return output


CASES = {
    "plain decoding": dict(lengths=[0, 9], width=1, heads=2, kv_heads=2, dim=16, capacity=32),
    "odd sizes": dict(lengths=[3, 0, 31], width=5, heads=6, kv_heads=2, dim=10, capacity=37),
    "several blocks": dict(
        lengths=[1095, 510, 0], width=5, heads=4, kv_heads=1, dim=64, capacity=1100
    ),
    "tree of two words": dict(
        lengths=[100, 7], width=41, heads=2, kv_heads=1, dim=8, capacity=160, tree=True
    ),
    "tree grown in steps": dict(
        lengths=[5, 20], width=3, heads=2, kv_heads=2, dim=8, capacity=40, tree=True, earlier=6
    ),
    "several query tiles": dict(lengths=[2], width=70, heads=4, kv_heads=1, dim=8, capacity=80),
}
NARROWED = [  # a case, its window, and the rows of its bias
    ("several blocks", 70, 3),
    ("odd sizes", 2, 1),
    pytest.param("several blocks", 600, 0, marks=pytest.mark.thorough),
    pytest.param("plain decoding", 0, 0, marks=pytest.mark.thorough),
    pytest.param("tree of two words", 20, 0, marks=pytest.mark.thorough),
    pytest.param("several query tiles", 69, 1, marks=pytest.mark.thorough),
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_matches_a_float64_loop(backend, case):
    inputs = make_case(**CASES[case])
    attend = jax.jit(functools.partial(verification_attention, layer=LAYER, backend=backend))
    np.testing.assert_allclose(attend(*inputs), one_query_at_a_time(*inputs), atol=5e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("case", "window", "bias_rows"), NARROWED)
def test_windows_and_biases_match_a_float64_loop(backend, case, window, bias_rows):
    inputs = make_case(**CASES[case])
    options = narrow(inputs, window, bias_rows)
    attend = jax.jit(functools.partial(verification_attention, layer=LAYER, backend=backend))
    expected = one_query_at_a_time(*inputs, **options)
    np.testing.assert_allclose(attend(*inputs, **options), expected, atol=5e-6)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_bfloat16_cache_matches_the_reference(backend):
    queries, keys, values, *rest = map(jnp.asarray, make_case(**CASES["several blocks"]))
    inputs = (queries, keys.astype(jnp.bfloat16), values.astype(jnp.bfloat16), *rest)
    actual = verification_attention(*inputs, layer=LAYER, backend=backend)
    expected = verification_attention(*inputs, layer=LAYER)
    assert actual.dtype == jnp.float32 and np.isfinite(actual).all()
    np.testing.assert_allclose(actual, expected, atol=2**-7)  # the weights are rounded to 8 bits


def test_bad_arguments_are_named():
    inputs = make_case(lengths=[1], width=1, heads=3, kv_heads=2, dim=4, capacity=8)
    with pytest.raises(ValueError, match="3 query heads cannot share 2"):
        verification_attention(*inputs)
    with pytest.raises(ValueError, match="unknown kernel back end 'cudnn'"):
        verification_attention(*inputs, backend="cudnn")
