"""This module holds the inputs and the reference on which all attention kernels are tested."""

import numpy as np
import pytest

from tests.support.tiers import thorough
from tests.support.trees import ancestry, random_parents

LAYER = 1


def make_case(lengths, width, heads, kv_heads, dim, capacity, tree=False, earlier=0):
    """Returns random inputs, with NaN in every slot and layer that no query may read."""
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
    """Returns the options for a sliding window and biases, and puts NaN before the window."""
    queries, keys, values, lengths, _ = inputs
    starts = lengths[:, None] + np.arange(queries.shape[1], dtype=np.int32)[::-1] - window
    for row, start in enumerate(np.clip(starts.min(axis=1), 0, lengths)):
        keys[row, :, :, :start] = values[row, :, :, :start] = np.nan
    shape = (bias_rows, *queries.shape[1:3], keys.shape[3])
    bias = np.random.default_rng(1).normal(size=shape).astype(np.float32) if bias_rows else None
    return {"starts": starts, "bias": bias}


def in_a_ring(inputs, starts, capacity):
    """Returns the inputs with each row's slots from its earliest start on wound into a ring."""
    queries, keys, values, lengths, visible = inputs
    rings = np.full((2, *keys.shape[:3], capacity, keys.shape[4]), np.nan, keys.dtype)
    for row, begin in enumerate(np.clip(starts.min(axis=1), 0, lengths)):
        for slot in range(begin, min(begin + capacity, keys.shape[3])):
            rings[:, row, :, :, slot % capacity] = keys[row, :, :, slot], values[row, :, :, slot]
    return queries, *rings, lengths, visible


def one_query_at_a_time(
    queries, keys, values, lengths, visible, starts=None, bias=None, sinks=None
):
    """Returns the expected attention, from a plain loop in float64."""
    output = np.zeros(queries.shape)
    group = queries.shape[2] // keys.shape[2]
    for row, i, head in np.ndindex(queries.shape[:3]):
        first = 0 if starts is None else max(0, starts[row, i])
        slots = [*range(first, lengths[row]), *(lengths[row] + np.flatnonzero(visible[row, i]))]
        if slots:
            k, v = (np.float64(cache[row, LAYER, head // group, slots]) for cache in (keys, values))
            added = 0 if bias is None else bias[row % len(bias), i, head, slots]
            weights = np.exp(k @ np.float64(queries[row, i, head]) + added)
            sunk = 0 if sinks is None else np.exp(np.float64(sinks[head]))
            output[row, i, head] = weights @ v / (weights.sum() + sunk)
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
# Under a window of `capacity - 5`, the first row fills its ring, and begins and ends in one block.
RING = dict(lengths=[811, 254, 3], width=5, heads=2, kv_heads=1, dim=64, capacity=816)
NARROWED = [  # a case, its window, and the rows of its bias
    pytest.param("several blocks", 70, 3),
    pytest.param("odd sizes", 2, 1),
    thorough("several blocks", 600, 0),
    thorough("plain decoding", 0, 0),
    thorough("tree of two words", 20, 0),
    thorough("several query tiles", 69, 1),
]
