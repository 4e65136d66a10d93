"""Layers that keep different things get a cache each, and the engine sees one cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax_models import Block, random_model
from specjax_models.contract.cache import BaseCache, can_rewind, experts_read
from specjax_models.contract.versions import named_leaves
from specjax_models.families import FAMILIES, llama
from specjax_models.families.base import Config
from specjax_models.nn.cache_layout import CacheLayout
from specjax_models.nn.composite_cache import CompositeCache
from specjax_models.nn.decoder_layer import layers_of
from specjax_models.nn.kinds import Borrowed
from specjax_models.nn.kv_cache import KVCache
from specjax_models.nn.mlp import MLP
from tests.support import checkpoints

TOKENS = np.arange(5, 15, dtype="int32").reshape(2, 5)


@dataclasses.dataclass(frozen=True)
class Counting(MLP):
    """An MLP that says each live token chose one expert of its own."""

    def routed(self, parts, x, live):
        return self(parts, x, live), live.sum(axis=1, dtype=jnp.int32)


class Recurrent(BaseCache):
    rewinds = False
    state: jax.Array
    length: jax.Array


@pytest.fixture
def model(monkeypatch):
    """A model whose layers 1 and 3 have one K/V head, and count experts."""

    def architecture(config):
        a = llama.common(config)
        narrow = dataclasses.replace(layers_of(a)[0].mixer, kv_heads=1, window=3)
        counting = Counting(a.mlp_width, "silu", gated=True)
        return dataclasses.replace(a, mixers=(None, narrow) * 2, feed_forwards=(None, counting) * 2)

    family = dataclasses.replace(llama.FAMILY, architecture=architecture)
    monkeypatch.setitem(FAMILIES, "llama", family)
    return random_model(checkpoints.llama(num_hidden_layers=4), dtype="float32", backend="xla")


def test_each_store_has_one_part_and_all_share_one_length(model):
    leaves = named_leaves(model.empty_cache(2, 8))
    assert {name: leaf.shape[1:3] for name, leaf in leaves.items() if "values" not in name} == {
        "parts.kv.keys": (2, model.architecture.kv_heads),
        "parts.kv_from_1.keys": (2, 1),
        "length": (),
        "experts_read": (),
    }


def test_cached_passes_equal_forward_and_count_the_last_pass_s_experts(model):
    @jax.jit
    def read(cache, tokens, count):
        block = Block.chain(tokens, count)
        features, cache = model.extend(cache, block)
        return model.logits(features, block.live), model.commit(cache, cache.length + count)

    cache = model.empty_cache(2, 256).limited(4)
    _, cache = read(cache, TOKENS[:, :3], jnp.array([3, 2]))
    logits, cache = read(cache.take(np.array([1, 0])), TOKENS[::-1, 2:], jnp.array([3, 0]))
    np.testing.assert_allclose(logits[0], jax.jit(model.forward)(TOKENS)[1, 2:], atol=1e-5)
    assert experts_read(cache).tolist() == [6, 0]
    assert cache.widest_block() == cache.part("kv_from_1").widest_block() is not None


def test_one_recurrent_part_stops_the_whole_from_rewinding():
    length = jnp.array([4, 4], jnp.int32)
    cache = CompositeCache({}, length).with_parts({"kv": KVCache.empty((2, 1, 1, 8, 2), "float32")})
    hybrid = cache.with_parts({"recurrent": Recurrent(jnp.zeros((2, 3)), length)})
    wanted = jnp.array([2, 4], jnp.int32)
    assert (can_rewind(cache), cache.rewind_point(wanted).tolist()) == (True, [2, 4])
    assert (can_rewind(hybrid), hybrid.rewind_point(wanted).tolist()) == (False, [0, 4])
    assert "parts.recurrent.state" not in hybrid.contents().covered
    assert list(hybrid.contents().by_token) == ["parts.kv.keys", "parts.kv.values"]


def test_each_part_splits_and_saves_its_own_heads():
    parts = {"a": KVCache.empty((1, 1, 1, 4, 2), "float32", shards=2)}
    parts["b"] = KVCache.empty((1, 1, 3, 4, 2), "float32")
    cache = CompositeCache({}, jnp.zeros(1, jnp.int32)).with_parts(parts)
    assert cache.split_axes() == [2, 2, None, None, None]
    arrays = jax.device_get(named_leaves(cache))
    saved = cache.to_saved(arrays)
    assert [saved[f"parts.{name}.keys"].shape[2] for name in "ab"] == [1, 3]
    assert jax.tree.map(np.shape, cache.from_saved(saved)) == jax.tree.map(np.shape, arrays)


def test_a_layer_cannot_borrow_from_a_later_one():
    @dataclasses.dataclass(frozen=True)
    class Early:
        store = Borrowed(1)

    a = dataclasses.replace(llama.common(Config(checkpoints.llama())), mixers=(Early(), None))
    with pytest.raises(ValueError, match="layer 0 borrows the cache of layer 1"):
        CacheLayout(layers_of(a))
