"""The gated delta rule in JAX and Triton, against its recurrence run token by token in float64."""

import functools

import jax
import numpy as np
import pytest

from specjax_models.devices.backends import choose
from specjax_models.devices.delta_rule import EMPTY, LOST, Constants, Factors, Tokens

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TAPS, EPSILON = 2, 4, 8, 6, 4, 1e-6
CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
TREE = [-1, 0, 0, 1, -1, 3, 2, 5, 4]


@functools.cache
def jitted(name):
    backend = choose(name)
    read = functools.partial(backend.read_state, epsilon=EPSILON)
    return jax.jit(read, static_argnames="is_text"), jax.jit(backend.advance_state)


@pytest.fixture(params=["xla", pytest.param("pallas-triton-interpret", marks=pytest.mark.thorough)])
def rule(request):
    """A back end's two operations."""
    return jitted(request.param)


def drawn(seed, width):
    """Returns the tokens, the constants, the state and the tail of one row and one layer."""
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.normal(size=shape).astype("f4")

    tokens = Tokens(*(normal(1, width, n) for n in (CHANNELS, HEADS * VALUE_DIM, HEADS, HEADS)))
    constants = Constants(
        normal(CHANNELS, TAPS), normal(HEADS) - 2, normal(HEADS), normal(VALUE_DIM)
    )
    return tokens, constants, normal(1, 1, HEADS, KEY_DIM, VALUE_DIM), normal(1, 1, 3, CHANNELS)


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def visible_of(parents):
    nodes = range(len(parents))
    return np.array([[np.isin(nodes, path_to(node, parents)) for node in nodes]])


def stepwise(tokens, constants, state, tail, path):
    """Returns the outputs along a path, and the state after it."""
    taps, log_rates, biases, scale = (x.astype("f8") for x in constants)
    state, seen, outputs = state[0, 0].astype("f8"), list(tail[0, 0]), []
    for node in path:
        inputs, gates, strengths, decays = (x[0, node].astype("f8") for x in tokens)
        seen.append(inputs)
        mixed = (np.stack(seen[-TAPS:], axis=1) * taps).sum(axis=1)
        mixed /= 1 + np.exp(-mixed)
        pairs = mixed[: 2 * KEY_HEADS * KEY_DIM].reshape(2, KEY_HEADS, KEY_DIM)
        pairs = pairs / np.sqrt((pairs**2).sum(axis=2, keepdims=True) + 1e-6)
        q, k = pairs.repeat(HEADS // KEY_HEADS, axis=1)
        v = mixed[pairs.size :].reshape(HEADS, VALUE_DIM)
        state = state * np.exp(-np.exp(log_rates) * np.logaddexp(0, decays + biases))[:, None, None]
        u = (v - np.einsum("hkv,hk->hv", state, k)) / (1 + np.exp(-strengths))[:, None]
        state = state + k[:, :, None] * u[:, None, :]
        o = np.einsum("hkv,hk->hv", state, q) / np.sqrt(KEY_DIM)
        o = o / np.sqrt((o**2).mean(axis=1, keepdims=True) + EPSILON) * scale
        outputs.append(o.ravel() * gates / (1 + np.exp(-gates)))
    return np.array(outputs), state


def committed(advance, state, factors, path, depth):
    padded = np.array([[*path, *[0] * (depth - len(path))]], "i4")
    stacked = Factors(*(x[:, None] for x in factors))
    return np.asarray(advance(state, stacked, padded, np.array([len(path)], "i4")))[0, 0]


def assert_follows_recurrence(rule, case, parents, leaves, is_text=False):
    (read, advance), (tokens, constants, state, tail) = rule, case
    outputs, factors = read(tokens, constants, visible_of(parents), state, tail, 0, is_text=is_text)
    for path in (path_to(leaf, parents) for leaf in leaves):
        expected, after = stepwise(*case, path)
        np.testing.assert_allclose(np.asarray(outputs)[0, path], expected, atol=1e-4)
        np.testing.assert_allclose(
            committed(advance, state, factors, path, len(parents)), after, atol=1e-5
        )
    return np.asarray(outputs)[0], factors


@pytest.mark.parametrize("seed", range(8))
def test_every_node_of_a_random_forest_follows_the_recurrence(rule, seed):
    rng = np.random.default_rng(seed)
    parents = [int(rng.integers(max(-1, node - 4), node)) for node in range(len(TREE))]
    assert_follows_recurrence(rule, drawn(seed, len(TREE)), parents, range(len(TREE)))


def test_a_text_of_several_chunks_follows_the_recurrence():
    assert_follows_recurrence(
        jitted("xla"), drawn(0, 150), list(range(-1, 149)), [63, 149], is_text=True
    )


@pytest.mark.parametrize("strong", [1e2, 1e5, 1e30, np.inf])
def test_weak_decay_keeps_its_precision_after_strong_decay(rule, strong):
    case = drawn(1, len(TREE))
    case[0].decays[0, :2] = strong
    assert_follows_recurrence(rule, case, TREE, range(len(TREE)))


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("field", Tokens._fields)
def test_a_bad_token_reaches_only_its_descendants(rule, field, value):
    case = drawn(2, len(TREE))
    getattr(case[0], field)[0, 2] = value
    outputs, _ = assert_follows_recurrence(rule, case, TREE, [7, 8])
    if np.isnan(value):
        assert np.isnan(outputs[2]).all()
        assert np.isnan(outputs[6]).all() == (field != "gates")


def test_padding_may_hold_anything(rule):
    read, _ = rule
    (tokens, constants, *before), visible = drawn(3, len(TREE)), visible_of(TREE)
    visible[0, [2, 6]] = False
    clean = read(tokens, constants, visible, *before, 0, is_text=False)
    for x in tokens:
        x[0, [2, 6]] = np.nan
    found = read(tokens, constants, visible, *before, 0, is_text=False)
    jax.tree.map(np.testing.assert_array_equal, found, clean)
    assert np.isfinite(found[0]).all()


def test_a_row_that_adds_nothing_keeps_its_bits_and_others_are_emptied_or_lost(rule):
    _, advance = rule
    state = np.tile(np.array([-0.0, 1e-42, np.inf, 1.5], "f4"), (3, 1, HEADS, KEY_DIM, 1))
    shapes = [(KEY_HEADS, KEY_DIM), (HEADS, 4), (HEADS,)]
    factors = Factors(*(np.full((3, 1, 2, *shape), np.nan, "f4") for shape in shapes))
    after = advance(state, factors, np.zeros((3, 2), "i4"), np.array([0, EMPTY, LOST], "i4"))
    assert np.asarray(after)[0].tobytes() == state[0].tobytes()
    assert not after[1].any()
    assert np.isnan(after[2]).all()


def test_the_solve_calls_no_lapack_whose_threads_deadlock_on_a_mesh():
    tokens, constants, state, tail = drawn(0, len(TREE))
    lowered = jitted("xla")[0].lower(tokens, constants, visible_of(TREE), state, tail, 0)
    assert "custom_call" not in lowered.as_text()


def test_a_run_of_one_token_stays_precise():
    """Equal keys at full strength and without decay couple the updates most."""
    tokens, *rest = drawn(4, 64)
    tokens.inputs[:], tokens.strengths[:], tokens.decays[:] = tokens.inputs[:, :1], 20, -20
    assert_follows_recurrence(jitted("xla"), (tokens, *rest), list(range(-1, 63)), [63])
