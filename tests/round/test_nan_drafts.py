"""A draft whose keys or values are not finite harms only the tokens that attend to it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax_models.devices.backends import choose
from specjax_models.nn.kv_cache import KVCache
from tests.functions import networks
from tests.kernels.backends import KERNELS

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
NATIVE = pytest.param("native", marks=pytest.mark.native)

# Node 0 has the children 1 and 2, and node 3 is the child of node 1.
TREE = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]], bool)


@pytest.mark.parametrize("backend", ["xla", NATIVE, *KERNELS])
def test_attention_passes_a_bad_entry_only_to_the_queries_that_see_it(backend):
    """Each row spoils one number of node 1, in its keys or its values."""
    spoiled = [(0, np.nan), (0, np.inf), (1, np.nan), (1, np.inf), (1, -np.inf)]
    rows, dtype = len(spoiled), jnp.float32 if backend == "native" else jnp.bfloat16
    queries, *sound = np.random.default_rng(0).uniform(size=(3, rows, 4, 1, 64)).astype("f4")
    bad = np.array(sound)
    for row, (part, number) in enumerate(spoiled):
        bad[part, row, 1, 0, 5] = number
    block = sj.Block(*np.zeros((2, rows, 4), np.int32), np.tile(TREE, (rows, 1, 1)))
    kernels = choose(backend)

    @jax.jit
    def attend(keys, values):
        cache = KVCache.empty((rows, 1, 1, 8, 64), dtype)
        return cache.attend(kernels, block, 0, None, queries, keys, values)[0]

    found, expected = np.asarray(attend(*bad)), np.asarray(attend(*sound))
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(found[:, [0, 2]], expected[:, [0, 2]])
    assert not np.isfinite(found[:, [1, 3]]).all(axis=(2, 3)).any()


class Spoiler(sj.Drafter):
    """Proposes the continuation that `text` holds, with the token `bad` in some places.

    The rounds take turns: a chain that ends badly, no draft, which leaves its slots stale, and a
    tree in which the bad token is the elder sibling of the right one.
    """

    text: jax.Array
    bad: int

    def init(self, context):
        return jnp.zeros_like(context.length)

    def extent(self, k):
        return sj.Extent(4, 4, branches=True)

    def propose(self, state, context, stream):
        turn = state % 3
        ahead = jnp.array([[0, 1, -1, -1], [0, 1, 2, 3], [-1, 0, 1, -1]])[turn]
        parents = jnp.array([[-1, 0, 1, 2], [-1, 0, 1, 2], [-1, -1, 1, 2]])[turn]
        written = (context.length - context.prompt_length)[:, None]
        tokens = jnp.where(ahead < 0, self.bad, self.text[written + ahead])
        return sj.Draft(tokens, jnp.where(turn == 1, 0, 4), parents=parents), state + 1


def check_decoding(sound, spoil, **options):
    """`spoil(token)` gives the model `sound` with NaN or infinity in one token's embedding."""
    start, budget = [3, 1, 4], 12

    def decode(model, bad, prompt=start):
        spoiler = Spoiler(jnp.array(text + [0] * 8), bad)
        return sj.generate(model, prompt, draft=spoiler, k=4, max_new_tokens=budget, **options)[0]

    text = [0] * budget
    text = decode(sound, 0).tokens
    unused = min({*range(1, 20)} - {*start, *text})
    expected, found = decode(sound, unused), decode(spoil(unused), unused)
    assert found.tokens == expected.tokens == text
    assert found.stats.rounds == expected.stats.rounds == 6  # of 3, 1 and 3 tokens, twice

    # Plain decoding would meet these: a token that the model chooses, and one of the prompt.
    chosen = next(token for token in text[:-1] if token not in start)
    for bad, prompt in (chosen, start), (unused, [3, unused, 4]):
        with pytest.raises(FloatingPointError):
            decode(spoil(bad), unused, prompt)


@pytest.mark.long(keep=1)
@pytest.mark.parametrize(
    ("name", "backend", "layout"),
    [
        ("llama-biased", "xla", "replay_frontier"),
        thorough("flan-t5", "xla", "replay_frontier"),
        thorough("mistral", "pallas-triton-interpret", "retained_frontier"),
    ],
)
def test_a_loaded_model_raises_only_where_plain_decoding_would(tiny, name, backend, layout):
    sound = tiny(name, backend=backend)

    def spoil(token):
        table = sound.params["embedding.weight"].at[0, token].set(np.nan)
        return sound.with_params(sound.params | {"embedding.weight": table})

    check_decoding(sound, spoil, layout=layout)


def network(params, tokens, positions, mask, store=lambda k, v, layer: (k, v)):
    """Two layers with an additive mask, which silences neither a bad key nor a bad value."""
    x, kept = params["embed"][tokens] + params["place"][positions], []
    for layer in range(2):
        q, k, v = (x @ params[name].reshape(networks.WIDTH, -1) for name in "qkv")
        k, v = store(k, v.swapaxes(1, 2), layer)
        scores = q @ k.swapaxes(1, 2) / 4 + jnp.where(mask, 0, -1e30)
        x = jnp.tanh(x + jax.nn.softmax(scores) @ v.swapaxes(1, 2))
        kept.append((k, v))
    return x @ params["head"], kept


def apply(params, tokens):
    length = tokens.shape[1]
    return network(params, tokens, jnp.arange(length)[None], jnp.tri(length)[None] > 0)[0]


def cache(batch, capacity):
    keys = jnp.zeros((batch, capacity, networks.WIDTH))
    return [(keys, keys.swapaxes(1, 2))] * 2


def extend(params, cache, tokens, slots):
    def store(k, v, layer):
        return slots.write(cache[layer][0], k), slots.write(cache[layer][1], v, axis=2)

    return network(params, tokens, slots.positions, slots.mask, store)


@pytest.mark.thorough
@pytest.mark.parametrize("parts", [{}, {"cache": cache, "extend": extend}], ids=["bare", "cached"])
@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_function_raises_only_where_plain_decoding_would(parts, number):
    params = networks.weights()
    sound = sj.from_function(apply, params, **networks.SIZES, **parts)

    def spoil(token):
        return sound.with_params(params | {"embed": params["embed"].at[token].set(number)})

    check_decoding(sound, spoil)
