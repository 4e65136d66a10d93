"""The expert feed-forward against a loop in float64, and the ways in which its weights are held."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax_models import Backend
from specjax_models.checkpoints.random_tensors import RandomTensors
from specjax_models.checkpoints.stored_weights import StoredWeights
from specjax_models.checkpoints.trainable_weights import FreshWeights
from specjax_models.contract.digests import array_digests
from specjax_models.devices import backends
from specjax_models.families import qwen_moe
from specjax_models.nn.experts import Experts
from specjax_models.nn.kinds import Part
from tests.mesh.meshes import mesh_of
from tests.support import checkpoints, families
from tests.support.tiers import grid
from tests.support.weights import assert_same_weights

CONFIG = families.CONFIGS["qwen3-moe"]
ARCHITECTURE = qwen_moe.architecture(qwen_moe.FAMILY.config(CONFIG))
WIDTH, EXPERTS, HIDDEN, SHARED = 36, 24, 10, 7
KIND = Experts(EXPERTS, 3, HIDDEN, "silu", renormalize=False, shared=SHARED)
LIVE = np.arange(4)[None, :] < np.array([4, 0, 2])[:, None]
TOKENS = np.array([families.TEXT[:9]])


class Given(dict):
    """A `Source` of these tensors."""

    def require(self, name, shape):
        assert self[name].shape == shape

    def describe(self, name):
        return self[name].shape, self[name].dtype

    view = dict.__getitem__


def stored(tensors, backend):
    return StoredWeights(tensors, qwen_moe.FAMILY, ARCHITECTURE, backend, None, False, lambda _: 0)


def modules_of(weights):
    return {role: shape.read(weights, role) for role, shape in KIND.parts(WIDTH).items()}


@jax.jit
def second_layer(modules, x):
    return KIND.routed({role: Part(module, 1) for role, module in modules.items()}, x, LIVE)


@pytest.mark.long(keep=2)
@pytest.mark.parametrize(
    ("backend",),
    grid(
        ["auto", "xla", "pallas-triton-interpret", "pallas-tpu-interpret"],
        quick=lambda name: "pallas" not in name,
    ),
)
def test_nothing_counts_but_the_live_tokens_and_their_experts(backend):
    rng = np.random.default_rng(0)
    shapes = {
        "gate.weight": (EXPERTS, WIDTH),
        "experts.gate_up_proj": (EXPERTS, 2 * HIDDEN, WIDTH),
        "experts.down_proj": (EXPERTS, WIDTH, HIDDEN),
        "shared_expert_gate.weight": (1, WIDTH),
        "shared_expert.gate_proj.weight": (SHARED, WIDTH),
        "shared_expert.up_proj.weight": (SHARED, WIDTH),
        "shared_expert.down_proj.weight": (WIDTH, SHARED),
    }
    own = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    router, ups, downs, gate, *shared = own.values()
    x = rng.standard_normal((*LIVE.shape, WIDTH), np.float32)

    def mlp(x, gate, up, down):
        return down @ ((gate @ x) / (1 + np.exp(-gate @ x)) * (up @ x))

    expected, used = np.zeros(x.shape), np.zeros((len(x), EXPERTS), bool)
    for row, column in np.argwhere(LIVE):
        token = x[row, column].astype(np.float64)
        odds = np.exp(router @ token)
        expected[row, column] = mlp(token, *shared) / (1 + np.exp(-gate @ token))
        for i in np.argsort(-odds)[: KIND.chosen]:
            used[row, i] = True
            expected[row, column] += (
                odds[i] / odds.sum() * mlp(token, *np.split(ups[i], 2), downs[i])
            )

    unused = ~used.any(axis=0)
    assert unused.sum() > 5
    ups[unused] = downs[unused] = np.nan
    x[1], x[2, 2:] = np.inf, np.nan
    tensors = Given({f"layers.1.mlp.{name}": values for name, values in own.items()})
    tensors |= {f"layers.0.mlp.{name}": values * np.nan for name, values in own.items()}
    found, distinct = second_layer(modules_of(stored(tensors, backends.choose(backend))), x)
    np.testing.assert_allclose(np.asarray(found)[LIVE], expected[LIVE], atol=1e-5)
    assert distinct.tolist() == used.sum(axis=1).tolist()


def test_fresh_experts_differ_and_compute():
    modules = modules_of(FreshWeights(qwen_moe.FAMILY, ARCHITECTURE, np.random.default_rng(0), {}))
    weights = np.asarray(modules["experts_up"].weight.get_value())
    assert weights.shape == (2, EXPERTS, 2 * HIDDEN, WIDTH)
    assert (weights.std(axis=1) > 0.3 * WIDTH**-0.5).all()
    assert jax.eval_shape(second_layer, modules, jnp.ones((3, 4, WIDTH)))[0].shape == (3, 4, WIDTH)


def test_fused_tensors_give_the_weights_of_separate_ones(tiny, tmp_path):
    tensors = families.random_tensors("qwen3-moe")
    for module in "model.layers.0.mlp.experts", "model.layers.1.mlp.experts":
        gate, up, down = (
            np.stack([tensors.pop(f"{module}.{i}.{part}_proj.weight") for i in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{module}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{module}.down_proj"] = down
    assert_same_weights(sj.load(checkpoints.write(tmp_path, CONFIG, tensors)), tiny("qwen3-moe"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts_per_tok": 9}, "num_experts_per_tok = 9, but num_experts = 8"),
        ({"mlp_only_layers": "0"}, "mlp_only_layers must list layers"),
        ({"layer_types": [checkpoints.SLIDING] * 2}, "layer_types"),
        ({"moe_intermediate_size": 21}, r"experts\.0\.gate_proj\.weight has shape \(20, 36\)"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, message):
    checkpoints.write(tmp_path, CONFIG | change, families.random_tensors("qwen3-moe"))
    with pytest.raises(sj.CheckpointError, match=message):
        sj.load(tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    tensors = families.random_tensors("qwen3-moe")
    del tensors["model.layers.1.mlp.experts.5.up_proj.weight"]
    with pytest.raises(sj.CheckpointError, match=r"no tensor layers\.1\.mlp\.experts\.5\.up_proj"):
        sj.load(checkpoints.write(tmp_path, CONFIG, tensors))


def test_both_layouts_have_the_same_digests(folder, monkeypatch):
    stacked = sj.load(folder("gpt-oss"), backend="xla", quantize="int8")
    monkeypatch.setattr(Backend, "unrolls_layers", True)
    unrolled = sj.load(folder("gpt-oss"), backend="xla", quantize="int8")
    assert (unrolled.experts_up.weight.dtype, unrolled.router.weight.dtype) == ("int8", "float32")
    assert stacked.card.revision == unrolled.card.revision
    assert stacked.card.loaded == unrolled.card.loaded == array_digests(jax.device_get(unrolled))


@pytest.mark.parametrize("is_unrolled", [False, True])
def test_loading_holds_no_second_copy(monkeypatch, is_unrolled):
    monkeypatch.setattr(Backend, "unrolls_layers", is_unrolled)
    weights = stored(source := RandomTensors("bfloat16", 0), backends.choose("xla"))
    source.require("the pool of random numbers", (64, 512, 256))
    tracemalloc.start()
    try:
        module = weights.experts("experts_up", 64, 256, 256, 256)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.1 * module.weight.nbytes


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("options", [{"mesh": "1x2"}, {"backend": "auto"}], ids=["mesh", "native"])
def test_the_gradient_is_the_same_on_any_back_end_and_mesh(tiny, options):
    @jax.jit
    def gradient(model):
        def loss(params):
            return model.with_params(model.params | params).forward(TOKENS)[0, -1, 7]

        return jax.grad(loss)({k: v for k, v in model.params.items() if k in names})

    names = "router.bias", "experts_down.bias", "mlp_norm.scale"
    options = {"mesh": mesh_of(options["mesh"])} if "mesh" in options else options
    found, expected = (gradient(tiny("gpt-oss", **how)) for how in (options, {"backend": "xla"}))
    for name in names:
        assert np.abs(expected[name]).max() > 0.01
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)


@pytest.mark.thorough
def test_each_device_holds_its_share_of_every_expert_in_int8(tiny, monkeypatch, folder):
    whole = tiny("gpt-oss", backend="xla", quantize="int8")
    expected = jax.jit(type(whole).forward)(whole, TOKENS)
    monkeypatch.setattr(Backend, "unrolls_layers", True)
    model = sj.load(folder("gpt-oss"), mesh=mesh_of("1x2"), quantize="int8")
    for module, share in (model.experts_up, (22, 36)), (model.experts_down, (36, 11)):
        for layer in module.weight.get_value().arrays:
            assert {shard.data.shape for shard in layer.addressable_shards} == {(1, 6, *share)}
    np.testing.assert_allclose(jax.jit(type(model).forward)(model, TOKENS), expected, atol=1e-4)
