"""The rings of windowed layers, against attention in NumPy over lists that forget nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax_models import Block, catch_up, first_cache, prefill, rewind
from specjax_models.contract.cache import bytes_of, grow_like, place_rows, take_rows
from specjax_models.contract.versions import named_leaves, with_leaves
from specjax_models.devices.backends import choose
from specjax_models.nn.kv_cache import KVCache
from specjax_models.nn.windowed_cache import WindowedCache
from tests.kernels.backends import KERNELS
from tests.support.tiers import thorough
from tests.support.trees import ancestry, random_parents

# With blocks of WIDTH, these fill a ring of 128 slots, leave most of one spare, and need 256.
WINDOWS, WIDTH = (104, None, 5, 104, 130), 24
ROWS, DIM = 3, 64


def empty(capacity, width=WIDTH, dtype=jnp.float32):
    cache = KVCache.empty((ROWS, len(WINDOWS), 1, capacity, DIM), dtype)
    return WindowedCache(**vars(cache), windows=WINDOWS).limited(width)


@functools.partial(jax.jit, static_argnums=0)
def attend(backend, cache, block, heads):
    outputs = []
    for layer, window in enumerate(WINDOWS):
        own = heads[:, :, :, layer, None]
        mixed, cache = cache.attend(backend, block, jnp.int32(layer), window, *own)
        outputs.append(mixed[:, :, 0])
    return jnp.stack(outputs, axis=2), cache


commit = jax.jit(WindowedCache.commit, static_argnums=1)


def expected(text):
    """Returns each layer's attention for the last of some [tokens, 3, layers, dim] heads."""
    outputs = []
    for layer, window in enumerate(WINDOWS):
        queries, keys, values = text[-(window or len(text)) :, :, layer].transpose(1, 0, 2)
        weights = np.exp(keys @ queries[-1])
        outputs.append(weights @ values / weights.sum())
    return outputs


def moved(cache, like):
    """Returns the cache as it is after being saved, and resumed where caches are like `like`."""
    saved = {name: x for name, x in named_leaves(jax.device_get(cache)).items() if x.size}
    return with_leaves(like, like.from_saved(cache.to_saved(saved)))


@pytest.mark.long(keep=1)
@pytest.mark.parametrize(
    ("backend", "seed"),
    [("auto", 0), thorough("xla", 1), thorough("pallas-triton-interpret", 2), thorough("auto", 3)],
)
def test_any_run_of_trees_retreats_growth_and_moves_attends_to_the_window(backend, seed):
    rng, backend, cache = np.random.default_rng(seed), choose(backend), empty(128)
    texts, restarts = [np.zeros((0, 3, len(WINDOWS), DIM), "f4")] * ROWS, 0
    for turn in range(60):
        if max(map(len, texts)) + WIDTH > cache.keys.shape[3]:
            cache = grow_like(cache, jax.eval_shape(functools.partial(empty, 1024)))
        if turn in (35, 45):  # to rings that are larger, or for one window gone, and back
            cache = moved(cache, empty(1024, 800 if turn == 35 else WIDTH))

        heads = 0.4 * rng.standard_normal((3, ROWS, WIDTH, len(WINDOWS), DIM), "f4")
        visible, path = np.zeros((ROWS, WIDTH, WIDTH), bool), np.zeros((ROWS, WIDTH), np.int32)
        kept = []
        for row, count in enumerate(rng.choice([0, 3, WIDTH, WIDTH, WIDTH], ROWS)):
            parents = random_parents(rng, WIDTH) if rng.random() < 0.4 else range(-1, WIDTH - 1)
            visible[row, :count] = ancestry(parents)[:count]
            kept.append(np.flatnonzero(visible[row, rng.integers(count // 2, count or 1)]))
            path[row, : len(kept[row])] = kept[row]
            if count and count - 1 not in kept[row]:  # a rejected draft leaves NaN behind
                heads[rng.integers(1, 3), row, count - 1] = np.nan
        block = Block(0 * path, visible.sum(axis=2, dtype=np.int32) - 1, visible)
        found, cache = attend(backend, cache, block, heads)

        for row, nodes in enumerate(kept):
            texts[row] = np.concatenate([texts[row], heads[:, row, nodes].swapaxes(0, 1)])
            for back, node in enumerate(nodes[::-1]):
                wanted = expected(texts[row][: len(texts[row]) - back])
                np.testing.assert_allclose(np.asarray(found)[row, node], wanted, atol=1e-5)
        length = np.array([len(text) for text in texts], np.int32)
        cache = commit(cache, backend, length, path)

        # Row 0 goes back exactly as far as it may, and row 1 once goes one token further.
        floor = np.asarray(cache.floor)
        if turn % 5 == 0 and floor[0]:
            length[0] = floor[0]
        if turn == 50:
            length[1] = floor[1] - 1
        reached = np.asarray(cache.rewind_point(length))
        restarts += (reached != length).sum()
        texts = [text[:end] for text, end in zip(texts, reached, strict=True)]
        cache = commit(cache, backend, reached)
    assert restarts == 1 and len(texts[2]) > 300


@pytest.mark.long(keep=1)
@pytest.mark.thorough
@pytest.mark.parametrize("kernels", KERNELS)
def test_every_kernel_serves_a_tree_that_wraps_round_a_ring(kernels):
    """Row 0's tree crosses the end of its ring, row 1's lies past it, and row 2 starts again."""
    rng, cache = np.random.default_rng(0), empty(512, dtype=jnp.bfloat16)
    heads = 0.4 * rng.standard_normal((3, ROWS, 14, WIDTH, len(WINDOWS), DIM), "f4")
    heads, tokens = heads.astype(jnp.bfloat16).astype("f4"), np.zeros((ROWS, WIDTH), np.int32)
    for turn in range(12):
        count = ends(WIDTH * (turn < 5), WIDTH, WIDTH)
        cache = attend(choose("xla"), cache, Block.chain(tokens, count), heads[:, :, turn])[1]
        cache = commit(cache, choose("xla"), cache.length + count)
    cache = commit(cache, choose("xla"), length := ends(120, 288, 0))
    whole = heads.reshape(3, ROWS, -1, len(WINDOWS), DIM)
    texts = [whole[:, row, :end].swapaxes(0, 1) for row, end in enumerate(length)]

    path = np.arange(0, WIDTH, 2, dtype=np.int32)  # each odd node is a leaf beside that path
    visible = np.stack([ancestry([-1, *((np.arange(1, WIDTH) - 1) // 2 * 2)])] * ROWS)
    tree, backend = Block(tokens, visible.sum(axis=2, dtype=np.int32) - 1, visible), choose(kernels)
    for turn in 12, 13:
        found, cache = attend(backend, cache, tree, heads[:, :, turn])
        cache = commit(cache, backend, cache.length + len(path), np.stack([path] * ROWS))
        for row in range(ROWS):
            texts[row] = np.concatenate([texts[row], heads[:, row, turn][:, path].swapaxes(0, 1)])
            np.testing.assert_allclose(found[row, path[-1]], expected(texts[row]), atol=5e-3)


TEXT = np.random.default_rng(0).integers(258, size=(2, 512), dtype=np.int32)
read = jax.jit(prefill, static_argnames="drafts")


@jax.jit
def next_logits(model, cache):
    block = Block.window(TEXT, cache.length, cache.length + 1, 1)
    return model.logits(model.extend(cache, block)[0], block.live)[:, 0]


def ends(*lengths):
    return np.array(lengths, np.int32)


@pytest.fixture(scope="module")
def plain(tiny):
    """The logits of one pass without a cache."""
    return np.asarray(jax.jit(lambda model: model.forward(TEXT[:, :401]))(tiny("gemma3")))


@pytest.mark.thorough
def test_going_back_too_far_gives_nan_and_rewind_reads_the_text_again(tiny, plain):
    model = tiny("gemma3")
    cache = read(model, TEXT, ends(400, 400), drafts=4)
    found = next_logits(model, model.commit(cache, ends(300, 200)))
    np.testing.assert_allclose(found[0], plain[0, 300], atol=1e-4)
    assert np.isnan(found[1]).all()

    cache = rewind(model, cache, ends(300, 200))
    assert cache.length.tolist() == [300, 0]
    found = next_logits(model, jax.jit(catch_up)(model, cache, TEXT, ends(300, 200)))
    np.testing.assert_allclose(found, plain[[0, 1], [300, 200]], atol=1e-4)


@pytest.mark.thorough
def test_a_cache_that_was_not_limited_takes_any_block_and_any_retreat(tiny, plain):
    model, block = tiny("gemma3"), Block.chain(TEXT[:, :400], ends(400, 400))
    cache = model.commit(model.extend(model.empty_cache(2, 512), block)[1], ends(400, 400))
    found = next_logits(model, model.commit(cache, ends(9, 200)))
    np.testing.assert_allclose(found, plain[[0, 1], [9, 200]], atol=1e-4)


@pytest.mark.thorough
def test_a_row_can_be_taken_cut_back_and_read_on_in_another(tiny, plain):
    model, other = tiny("gemma3"), np.stack([TEXT[1], TEXT[1]])
    other[0, 380:] = 7
    row = take_rows(read(model, other, ends(400, 0), drafts=4), np.array([0]))
    cache = place_rows(read(model, TEXT, ends(9, 9), drafts=4), ends(1), row)
    cache = rewind(model, cache, ends(9, 380))
    assert cache.length.tolist() == [9, 380]
    found = next_logits(model, jax.jit(catch_up)(model, cache, TEXT, ends(9, 400), None))
    np.testing.assert_allclose(found, plain[[0, 1], [9, 400]], atol=1e-4)


def limited(model, capacity, drafts=4):
    text = jax.ShapeDtypeStruct((1, capacity), jnp.int32)
    return jax.eval_shape(functools.partial(first_cache, drafts=drafts), model, text, ends(0))


def test_a_block_that_is_too_wide_for_a_ring_is_refused(tiny):
    model, block = tiny("mistral"), Block.chain(TEXT[:1, :257], ends(257))
    with pytest.raises(ValueError, match=r"257 tokens is too wide .* room for 123"):
        jax.eval_shape(type(model).extend, model, limited(model, 512), block)
    assert limited(model, 512, drafts=256).widest_block() >= 258


def test_memory_follows_the_text_up_to_the_window_and_then_stops(tiny):
    def slots(name, capacity):
        """Returns the slots of all layers. Each has a key and a value of two heads, in float32."""
        model = tiny(name)
        return bytes_of(limited(model, capacity)) // (16 * model.architecture.head_dim)

    capacities = [32, 128, 256, 4096]
    assert [slots("mistral", n) for n in capacities] == [64, 256, 256, 256]
    assert [slots("mistral-alternating", n) for n in capacities] == [64, 256, 512, 4096 + 256]
