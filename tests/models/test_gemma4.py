"""What Gemma 4 needs beyond the tests of every family."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import specjax as sj
from specjax import training
from specjax.drafters import KINDS
from specjax_models import Block
from specjax_models.checkpoints.loading import Checkpoint
from specjax_models.checkpoints.saving import save_model
from specjax_models.contract.versions import named_leaves
from tests.golden.saved import finish
from tests.mesh.meshes import mesh_of
from tests.models.test_every_family import read
from tests.models.test_same_bits import assert_same_bits
from tests.support import checkpoints, families
from tests.support.checkpoints import FULL, SLIDING
from tests.support.families import CONFIGS

SHARING = CONFIGS["gemma4"]


def test_a_multimodal_checkpoints_text_model_is_saved_under_transformers_names(tiny, tmp_path):
    save_model(tmp_path, tiny("gemma4-with-vision"), {})
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert saved and saved.keys() <= families.recorded("gemma4-with-vision")["tensors"].keys()


def test_layers_that_borrow_take_no_room_in_the_cache(tiny):
    leaves = named_leaves(tiny("gemma4").empty_cache(1, 32))
    assert {name: x.shape for name, x in leaves.items() if name.endswith("keys")} == {
        "parts.kv.keys": (1, 2, 2, 32, 8),
        "parts.kv_from_1.keys": (1, 1, 2, 32, 16),
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ({"num_kv_shared_layers": 4}, "leaves layer 1 no earlier layer of its type"),
        ({"num_kv_shared_layers": 9}, "leaves layer 0 no earlier layer of its type"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "skip in per_layer_config"),
        ({"per_layer_config": {"5": {"head_dim": 8}}}, "'5', which is no layer"),
        ({"per_layer_config": {"1": {"num_key_value_heads": 3}}}, "cannot share 3 K/V heads"),
        ({"rope_parameters": {SLIDING: {"rope_theta": 9}}}, f"rope_parameters has no {FULL}"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input = 100"),
        ({"enable_moe_block": True, "num_experts": 6, "top_k_experts": 7}, "top_k_experts = 7"),
        ({"model_type": "gemma4_unified_text"}, "hidden_size_per_layer_input = 6"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(sj.CheckpointError, match=message):
        Checkpoint(checkpoints.write(tmp_path, SHARING | changes, {}))


def test_only_a_layer_that_borrows_may_have_a_spare_projection(tmp_path):
    def load(name, layer):
        spare = {f"model.{layer}.self_attn.v_proj.weight": np.ones((16, 36), np.float32)}
        tensors = families.random_tensors(name) | spare
        return sj.load(checkpoints.write(tmp_path / name, CONFIGS[name], tensors), progress=False)

    assert load("gemma4", "layers.3").card.layers == 5
    with pytest.raises(sj.CheckpointError, match=r"layers\.1\.self_attn\.v_proj\S* has no place"):
        load("gemma4-unified", "language_model.layers.1")


@pytest.mark.thorough
@pytest.mark.long(keep=1)
def test_layers_borrow_from_a_ring_that_has_wrapped(tiny):
    model, text = tiny("gemma4"), np.random.RandomState(0).randint(256, size=(300, 1)).astype("i4")
    cache = model.empty_cache(1, 320).limited(20)
    assert cache.part("kv").rings[5].size < len(text)
    for tokens in text.reshape(-1, 20):
        logits, cache = read(model, cache, tokens)
    np.testing.assert_allclose(logits, jax.jit(model.forward)(text.T)[0, -20:], atol=1e-4)


@pytest.mark.thorough
@pytest.mark.long(keep=0)
def test_a_tree_decodes_through_rings_and_resumes_on_a_mesh(tiny, tmp_path):
    """The model's global layers have one K/V head, which both devices then hold."""
    name = "gemma4-unified"

    def decoder(**options):
        draft = tiny(name, noise=0.03, **options)
        return sj.Decoder(tiny(name, **options), draft=draft, tree=[2, 1])

    prompts = [np.random.RandomState(n).randint(256, size=n).tolist() for n in (250, 3)]
    whole, sharded = decoder(), decoder(mesh=mesh_of("1x2"))
    state, _ = sj.step(whole, sj.init(whole, prompts, jax.random.key(0), max_new_tokens=12))
    assert state.cache.part("kv").rings
    sj.save(tmp_path, whole, state)
    found = finish(sharded, sj.resume(tmp_path, sharded))[0]
    logits = jax.jit(whole.target.forward)(jnp.array([prompts[0] + found]))
    assert logits[0, 249:-1].argmax(axis=-1).tolist() == found


@pytest.mark.thorough
@pytest.mark.long(keep=0)
def test_a_drafter_that_taps_its_layers_trains_and_drafts(tiny):
    target, adam = tiny("gemma4"), optax.adam(1e-2)
    state = training.init(KINDS["eagle3"].create(target, depth=2), adam, jax.random.key(0))
    texts = training.annotate(state.drafter, target, np.array([families.TEXT]))
    state, _ = training.train_step(state, target, texts, optimizer=adam)
    how = {"draft": state.drafter, "k": 2, "max_new_tokens": families.NEW_TOKENS}
    results = sj.generate(target, families.PROMPTS, progress=False, **how)
    assert [result.tokens for result in results] == families.recorded("gemma4")["greedy"]


@pytest.mark.native
@pytest.mark.optimised
@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("name", ["gemma4", "gemma4-experts"])
def test_a_token_gets_the_same_bits_at_any_width(folder, name):
    assert_same_bits(folder(name))


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("backend", ["auto", "pallas-triton-interpret", "pallas-tpu-interpret"])
def test_heads_of_the_published_sizes_give_the_logits_of_forward(backend):
    sizes = {"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0}
    model = sj.random_model(SHARING | sizes | layers, dtype="float32", backend=backend)
    tokens = jnp.arange(9, dtype=jnp.int32)[None]
    block = Block.chain(tokens, jnp.array([9]))
    features, _ = jax.jit(model.extend)(model.empty_cache(1, 128), block)
    expected = jax.jit(model.forward)(tokens)
    np.testing.assert_allclose(model.logits(features, block.live), expected, atol=1e-4)
