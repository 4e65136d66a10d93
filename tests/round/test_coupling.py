import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

from specjax import coupling

WEIGHTS = st.lists(st.integers(0, 9), min_size=4, max_size=4).filter(any)


def test_the_three_token_example():
    p, q = [0.30, 0.55, 0.15], [0.6, 0.3, 0.1]
    assert_allclose(coupling.acceptance_probability(p, q), [0.5, 1, 1])
    assert_allclose(coupling.acceptance_rate(p, q), 0.70)
    assert_allclose(coupling.residual(p, q), [0, 5 / 6, 1 / 6])
    assert_allclose(coupling.matrix(p, q), [[0.30, 0.25, 0.05], [0, 0.3, 0], [0, 0, 0.1]])
    assert doctest.testmod(coupling) == (0, 2)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(WEIGHTS, WEIGHTS)
def test_the_matrix_has_both_marginals_and_no_coupling_agrees_more_often(p, q):
    p, q = np.divide(p, sum(p)), np.divide(q, sum(q))
    joint = coupling.matrix(p, q)
    assert joint.min() >= 0
    assert_allclose([joint.sum(axis=1), joint.sum(axis=0)], [q, p], atol=1e-15)
    marginals = np.vstack([np.kron(np.eye(4), np.ones(4)), np.kron(np.ones(4), np.eye(4))])
    best = -linprog(-np.eye(4).ravel(), A_eq=marginals, b_eq=[*q, *p]).fun
    assert_allclose([joint.trace(), coupling.acceptance_rate(p, q)], best, atol=1e-9)


@pytest.mark.parametrize(
    ("p", "q", "accept", "residual"),
    [
        ([0.5, 0.5], [0.5, 0.5], [1, 1], [0.5, 0.5]),
        ([1, 0], [1, 0], [1, 0], [1, 0]),
        ([0, 1], [0.5, 0.5], [0, 1], [0, 1]),
        ([0.25, 0.75], [0, 1], [1, 0.75], [1, 0]),
        ([0.5, 0.5, 0], [0, 0, 1], [1, 1, 0], [0.5, 0.5, 0]),
        ([1, 1e-30], [1, 0], [1, 1], [1, 1e-30]),
    ],
    ids=["equal", "equal-points", "p-zero", "q-zero", "disjoint", "underflow"],
)
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_edges_give_no_nan(p, q, accept, residual, array):
    with jax.debug_nans(True), np.errstate(all="raise"):
        assert_allclose(coupling.acceptance_probability(array(p), array(q)), accept)
        assert_allclose(coupling.residual(array(p), array(q)), residual)
        assert_allclose(coupling.matrix(array(p), array(q)).sum(axis=0), p, atol=1e-20)


def test_a_greedy_tie_goes_to_the_first_token_and_rejects_the_other():
    p, q = coupling.greedy([[0, 3, 3], [0, 2, 3]])
    assert_array_equal(coupling.matrix(p, q), [[0, 0, 0], [0, 0, 0], [0, 1, 0]])


def test_rounded_figures_are_normalised_and_nan_is_refused():
    assert coupling.acceptance_rate([0.5, 0.509], [0.5, 0.509]) == pytest.approx(1)
    with pytest.raises(ValueError, match="NaN"):
        coupling.greedy([1, np.nan, 3])


def test_batches_broadcast_and_run_under_jit():
    p, q = np.random.default_rng(0).dirichlet(np.ones(5), (2, 3))
    expected = [coupling.matrix(row, q[0]) for row in p]
    assert_allclose(jax.jit(coupling.matrix)(p, q[0]), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("p", "cause"),
    [([2.0, -1.0], "not logits"), ([np.nan, 1], "NaN"), ([0.2, 0.2], "sum to 1"), ([1], "shapes")],
)
def test_what_is_no_distribution_is_refused(p, cause):
    with pytest.raises(ValueError, match=cause):
        coupling.residual(p, [0.5, 0.5])
