"""Token trees as lists of parents, with -1 for the root."""

import numpy as np


def random_parents(rng, size):
    return np.array([-1] + [rng.integers(i) for i in range(1, size)])


def ancestry(parents):
    """`visible[i, j]` where node j is node i or one of its ancestors."""
    visible = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            visible[node] |= visible[parent]
    return visible
