"""The native kernels of Gated DeltaNet match float64, with the bits of stepwise decoding."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import expit

from specjax_models.devices.delta_rule import EMPTY, LOST, Constants, Factors, Tokens
from specjax_models.devices.native import recurrent
from tests.support.trees import ancestry

pytestmark = pytest.mark.native

EPSILON, LAYER = 0.01, 1
# Two roots, a branch that goes on after another, and padding, which is token 4.
PARENTS = np.int32([[-1, 0, 0, 1, 3, 3, -1, 2, 5, 6], [-1, 0, 1, 2, 3, 3, 5, 6, 7, 8]])
LIVE = np.tile(np.arange(10) != 4, (2, 1))
VISIBLE = np.stack([ancestry(parents) for parents in PARENTS]) & LIVE[:, :, None]
SIZES = {"whole vectors": (2, 4, 16, 128, 4), "odd sizes": (3, 3, 5, 71, 2)}


@dataclasses.dataclass
class Case:
    tokens: list
    weights: list
    state: np.ndarray
    tail: np.ndarray

    def read(self, variant, visible=VISIBLE):
        arrays = (Tokens(*self.tokens), Constants(*self.weights), visible, self.state, self.tail)
        outputs, factors = recurrent.read(*arrays, LAYER, epsilon=EPSILON, variant=variant)
        return [np.asarray(each) for each in (outputs, *factors)]

    def advanced(self, variant, factors, path, count):
        """Returns the state after a path, with the same factors in both layers."""
        factors = Factors(*(np.stack([each, each], axis=1) for each in factors))
        path, count = np.int32(path), np.int32(count)
        return np.asarray(recurrent.advance(self.state, factors, path, count, variant=variant))


def make_case(key_heads, heads, key_dim, value_dim, taps):
    rng, channels = np.random.default_rng(0), 2 * key_heads * key_dim + heads * value_dim

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    tokens = [normal(2, 10, size) for size in (channels, heads * value_dim, heads, heads)]
    weights = [normal(channels, taps), normal(heads) - 1, normal(heads), normal(value_dim)]
    state, tail = normal(2, 2, heads, key_dim, value_dim), normal(2, 2, taps - 1, channels)
    return Case(tokens, weights, state, tail)


def path_to(row, token):
    return [] if token < 0 else [*path_to(row, PARENTS[row, token]), token]


def in_float64(case, row, path):
    """Returns the last token's output and the state after it."""
    state, window = np.float64(case.state[row, LAYER]), np.float64(case.tail[row, LAYER])
    heads, key_dim, value_dim = state.shape
    taps, log_rates, biases, scale = map(np.float64, case.weights)
    for token in path:
        inputs, gates, strengths, decays = (np.float64(each[row, token]) for each in case.tokens)
        window = np.vstack([window, inputs])[-taps.shape[1] :]
        mixed = (window * taps.T).sum(axis=0)
        both, values = np.split(mixed * expit(mixed), [-heads * value_dim])
        both = both.reshape(2, -1, key_dim)
        both /= np.sqrt((both**2).sum(axis=-1, keepdims=True) + 1e-6)
        queries, keys = both.repeat(heads // both.shape[1], axis=1)
        state = state * np.exp(-np.exp(log_rates) * np.logaddexp(0, decays + biases))[:, None, None]
        errors = values.reshape(heads, -1) - np.einsum("hk,hkv->hv", keys, state)
        state = state + np.einsum("h,hk,hv->hkv", expit(strengths), keys, errors)
    output = np.einsum("hk,hkv->hv", queries, state) / np.sqrt(key_dim)
    output *= scale / np.sqrt((output**2).mean(axis=-1, keepdims=True) + EPSILON)
    return output.ravel() * gates * expit(gates), state


@pytest.mark.parametrize("sizes", SIZES)
def test_every_node_of_a_tree_matches_a_float64_loop(variant, sizes):
    case = make_case(*SIZES[sizes])
    outputs, *factors = case.read(variant)
    assert not any(each[~LIVE].any() for each in (outputs, *factors))
    for row, token in np.argwhere(LIVE):
        path = path_to(row, token)
        output, state = in_float64(case, row, path)
        np.testing.assert_allclose(outputs[row, token], output, atol=2e-5)
        padded = [(path + [-1] * 10)[:10]] * 2
        actual = case.advanced(variant, factors, padded, [len(path)] * 2)
        np.testing.assert_allclose(actual[row, LAYER], state, atol=5e-6)


@pytest.mark.parametrize("sizes", SIZES)
def test_a_path_through_a_tree_has_the_bits_of_stepwise_decoding(variant, sizes):
    case, path = make_case(*SIZES[sizes]), path_to(0, 8)
    case.tokens[0][0, 2] = np.nan  # on another branch
    outputs, *factors = case.read(variant)
    step = dataclasses.replace(case)
    for token in path:
        step.tokens = [each[:, token : token + 1] for each in case.tokens]
        output, *own = step.read(variant, VISIBLE[:, :1, :1])
        np.testing.assert_array_equal(output[0, 0], outputs[0, token])
        step.state = step.advanced(variant, own, [[0], [0]], [1, 1])
        step.tail = np.concatenate([step.tail[:, :, 1:], np.stack([step.tokens[0]] * 2, 1)], 2)
    together = case.advanced(variant, factors, [path] * 2, [len(path), 0])
    assert np.isfinite(together).all()
    np.testing.assert_array_equal(together[0], step.state[0])
    np.testing.assert_array_equal(together[1], case.state[1])


def test_negative_counts_empty_a_row_or_spoil_it(variant):
    case = make_case(*SIZES["odd sizes"])
    emptied, spoiled = case.advanced(variant, case.read(variant)[1:], [[0], [0]], [EMPTY, LOST])
    assert not emptied.any() and np.isnan(spoiled).all()


def test_arguments_that_would_read_out_of_bounds_are_refused(variant):
    case, errors = make_case(*SIZES["odd sizes"]), (ValueError, jax.errors.JaxRuntimeError)
    for path, count in ([[10], [0]], [1, 1]), ([[0], [0]], [2, 1]):
        with pytest.raises(errors, match="leads outside"):
            case.advanced(variant, case.read(variant)[1:], path, count)
    with pytest.raises(errors, match="must follow an earlier one"):
        case.read(variant, VISIBLE & (np.arange(10) > 0)[None, :, None])
    with pytest.raises(errors, match="do not fit"):
        dataclasses.replace(case, state=case.state[:, :1]).read(variant)
