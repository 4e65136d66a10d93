import jax.numpy as jnp
import numpy as np
import pytest

from specjax_kernels import compact, store
from tests.kernels.backends import KERNELS
from tests.support.tiers import grid

CASES = {  # the rows' lengths, the block's width, the capacity, and whether it is a ring
    "a chain": ([0, 14, 37, 40], 5, 40, False),
    "a ring": ([126, 3, 511], 5, 128, True),
    "plain decoding": ([7, 8], 1, 24, False),
    "prefill": ([0, 77], 150, 200, False),
    "a whole ring": ([5, 300], 128, 128, True),
}
EACH = pytest.mark.parametrize(
    ("backend", "case"),
    grid(["xla", *KERNELS], CASES, quick=lambda _, case: case in ("a chain", "a ring")),
)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.float32(actual), np.float32(expected))


@EACH
def test_store_matches_a_loop(backend, case):
    lengths, width, capacity, ring = CASES[case]
    cache = normal(0, 2, len(lengths), 3, 2, capacity, 64).astype(jnp.bfloat16)
    new, live = normal(1, 2, len(lengths), width, 2, 64), normal(2, len(lengths), width) < 0.8
    live[:, 0], new[1, 0, 0, 1, 9] = True, np.inf
    actual = store(*cache, np.int32(lengths), *new, live, layer=1, ring=ring, backend=backend)
    expected = cache.copy()
    new[:, 0, 0, 1, 9] = np.nan, 0
    for row, i in np.argwhere(live):
        if ring or lengths[row] + i < capacity:
            expected[:, row, 1, :, (lengths[row] + i) % capacity] = new[:, row, i]
    assert_same(actual, expected)


@EACH
def test_compact_matches_a_loop(backend, case):
    lengths, width, capacity, ring = CASES[case]
    lengths = np.int32(lengths if ring else np.minimum(lengths, capacity - width))
    cache = normal(0, 2, len(lengths), 3, 2, capacity, 64).astype(jnp.bfloat16)
    path = np.sort(normal(1, len(lengths), width).argsort()[:, : width // 2 + 1]).astype(np.int32)
    actual, expected = compact(*cache, lengths, path, ring=ring, backend=backend), cache.copy()
    for (row, i), node in np.ndenumerate(path):
        to, source = (lengths[row] + np.array([i, node])) % capacity
        expected[:, row, :, :, to] = cache[:, row, :, :, source]
    assert_same(actual, expected)


def test_a_block_wider_than_its_ring_is_refused():
    cache, new = np.zeros((2, 1, 1, 1, 4, 8), np.float32), np.zeros((2, 1, 5, 1, 8), np.float32)
    with pytest.raises(ValueError, match="5 tokens do not fit in a ring of 4 slots"):
        store(*cache, np.int32([0]), *new, np.ones((1, 5), bool), ring=True)
