"""New kinds of mixer and feed-forward, in any order of layers, need no change to the model."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax.training import trainees
from specjax_models import Backend, Block, random_model
from specjax_models.families import FAMILIES, llama
from specjax_models.families.base import Config
from specjax_models.nn.decoder_layer import DecoderLayer, layers_of
from specjax_models.nn.kinds import Matrix
from specjax_models.nn.layer_loop import _in_loops
from specjax_models.nn.mlp import MLP
from tests.support import checkpoints
from tests.support.checkpoints import FULL, SLIDING
from tests.support.tiers import thorough
from tests.support.weights import assert_same_weights

LAYERS, OWN, NARROW, HIDDEN = 7, (0, 1, 3, 4, 6), (2, 5), 20
TOKENS = np.arange(5, 14, dtype="int32")[None]


@dataclasses.dataclass(frozen=True)
class OwnValue:
    """A token takes its own value, as attention with a window of 1 does."""

    role: str = "value"
    store = None

    def parts(self, width):
        return {self.role: Matrix(width, (width,)), "out": Matrix(width, (width,))}

    def prepare(self, positions):
        return None

    def __call__(self, parts, x, site, cache):
        return parts["out"](parts[self.role](x, site.live), site.live), cache


def architecture(config):
    narrow = MLP(HIDDEN, "silu", gated=True)
    return dataclasses.replace(
        llama.common(config),
        mixers=tuple(OwnValue() if i in OWN else None for i in range(LAYERS)),
        feed_forwards=tuple(narrow if i in NARROW else None for i in range(LAYERS)),
    )


@pytest.fixture
def twins(tmp_path, monkeypatch):
    """The folder of a model with new kinds, and a Mistral that computes the same."""
    modules = {**llama.FAMILY.modules, "value": ("layers.{}.self_attn.v_proj",)}
    family = dataclasses.replace(llama.FAMILY, architecture=architecture, modules=modules)
    monkeypatch.setitem(FAMILIES, "mixed", family)
    sizes = checkpoints.llama(num_hidden_layers=LAYERS, num_key_value_heads=6)
    usual = checkpoints.random_tensors(sizes)
    unread = [f"model.layers.{i}.self_attn.{part}_proj.weight" for i in OWN for part in "qk"]
    mixed = {name: values for name, values in usual.items() if name not in unread}
    for layer, part in itertools.product(NARROW, ["gate", "up", "down"]):
        name = f"model.layers.{layer}.mlp.{part}_proj.weight"
        mixed[name] = usual[name].take(range(HIDDEN), axis=int(part == "down"))
        if part == "down":
            usual[name][:, HIDDEN:] = 0
    kinds = [SLIDING if i in OWN else FULL for i in range(LAYERS)]
    mistral = sizes | {"model_type": "mistral", "sliding_window": 1, "layer_types": kinds}
    return (
        checkpoints.write(tmp_path / "mixed", sizes | {"model_type": "mixed"}, mixed),
        sj.load(checkpoints.write(tmp_path / "usual", mistral, usual), backend="xla"),
    )


@jax.jit
def passes(model):
    """The logits, the input of layer 4, and the features of an exit before that layer."""
    cache, block = model.empty_cache(1, 16), Block.chain(TOKENS, jnp.array([TOKENS.size]))
    features, states, _ = model.tap(cache, block, [4])
    early, _ = model.extend(cache, block, layers=4)
    return model.logits(features, block.live), model.final_norm(states[4]), early


@pytest.mark.long(keep=2)
@pytest.mark.parametrize(
    ("backend", "is_unrolled"), [thorough("auto", False), thorough("xla", True)]
)
def test_new_kinds_compute_what_their_equals_do(twins, monkeypatch, backend, is_unrolled):
    expected = jax.jit(type(twins[1]).forward)(twins[1], TOKENS)
    monkeypatch.setattr(Backend, "unrolls_layers", is_unrolled)
    model = sj.load(twins[0], backend=backend)
    logits, tapped, early = passes(model)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    np.testing.assert_allclose(jax.jit(type(model).forward)(model, TOKENS), expected, atol=1e-4)
    np.testing.assert_allclose(tapped, early, atol=1e-4)


def test_layers_share_a_stack_by_role_and_shape_and_save_under_their_own_names(twins, tmp_path):
    model = sj.load(twins[0], backend="xla")
    held = {name: getattr(model, name).weight.shape for name in ("qkv", "value", "out", "up")}
    assert held == {
        "qkv": (2, 108, 36),
        "value": (5, 36, 36),
        "out": (7, 36, 36),
        "up": (5, 100, 36),
    }
    assert model.up_from_2.weight.shape == (2, 2 * HIDDEN, 36)
    trainees.save(tmp_path / "saved", model, {})
    assert_same_weights(sj.load(tmp_path / "saved", backend="xla"), model)


def test_the_cache_has_the_window_of_an_attention_that_a_family_names(monkeypatch):
    def one_window(config):
        a = llama.common(config)
        mixer = dataclasses.replace(layers_of(a)[1].mixer, window=3)
        return dataclasses.replace(a, mixers=(None, mixer))

    monkeypatch.setitem(
        FAMILIES, "llama", dataclasses.replace(llama.FAMILY, architecture=one_window)
    )
    assert random_model(checkpoints.llama(), backend="xla").empty_cache(1, 8).windows == (None, 3)


def test_the_loops_visit_every_order_of_kinds_in_order():
    def note(kind, index, seen):
        return [*seen, (int(index), kind)]

    orders = [*itertools.product([0, 1], repeat=6), (0, 0, 1) * 4 + (2, 0), (2, *(0, 1) * 3), ()]
    with jax.disable_jit():
        for kinds in orders:
            assert _in_loops(note, kinds, 0, []) == list(enumerate(kinds))


def test_kinds_must_fit_the_layers_and_keep_their_roles_apart():
    a = llama.common(Config(checkpoints.llama()))
    with pytest.raises(ValueError, match="mixers has 1 entries for 2 layers"):
        dataclasses.replace(a, mixers=(OwnValue(),))
    with pytest.raises(ValueError, match="MLP needs another name for its 'up'"):
        DecoderLayer(OwnValue("up"), MLP(4, "relu", gated=False)).parts(4)
