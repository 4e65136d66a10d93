"""What must hold of each config in `tests.support.families`, against transformers' results."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import specjax as sj
from specjax import training
from specjax.drafters import Eagle3, EarlyExit
from specjax_models import Block, prefill
from specjax_models.checkpoints.loading import Checkpoint
from specjax_models.devices.native import build
from tests.mesh.meshes import mesh_of
from tests.support import checkpoints
from tests.support.families import CONFIGS, FIRSTS, NEW_TOKENS, PROMPTS, STRIDE, TEXT, recorded
from tests.support.tiers import grid

CAPACITY, BLOCK, PREFILLED = 128, 15, 66
NATIVE = [f"native-{variant.name}" for variant in build.VARIANTS if variant.runs_here]
OTHERS = ["xla", "pallas-tpu-interpret", "pallas-triton-interpret"]
BACKENDS = ["auto", *OTHERS, *(pytest.param(name, marks=pytest.mark.native) for name in NATIVE)]
NEAR = 0.06  # the noise of a draft that is often right

each_config = pytest.mark.parametrize("name", CONFIGS)


@jax.jit
def read(model, cache, tokens):
    """Returns the logits after each of the tokens, and the cache with them committed."""
    block = Block.chain(tokens[None], jnp.array([len(tokens)]))
    features, cache = model.extend(cache, block)
    logits = model.logits(features, block.live)[0]
    return logits, model.commit(cache, cache.length + len(tokens))


def logits_of(model, width=BLOCK, first=0):
    """Returns the recorded tokens' logits from position `first` on, in passes of `width`."""
    cache, found = model.empty_cache(1, CAPACITY), []
    if first:
        text = jnp.array([TEXT + [0] * (CAPACITY - len(TEXT))])
        cache = jax.jit(prefill)(model, text, jnp.array([first]))
    for tokens in np.reshape(TEXT[first:], (-1, width)):
        logits, cache = read(model, cache, tokens.astype(np.int32))
        found.append(np.asarray(logits))
    return np.concatenate(found)[:, ::STRIDE]


def assert_as_transformers(found, name):
    np.testing.assert_allclose(found, recorded(name)["logits"][-len(found) :], atol=1e-4)


@pytest.mark.long(keep=5)
@pytest.mark.parametrize(
    ("name", "backend"), grid(CONFIGS, BACKENDS, quick=lambda n, b: n in FIRSTS and b == "auto")
)
def test_logits_in_blocks(tiny, name, backend):
    assert_as_transformers(logits_of(tiny(name, backend=backend)), name)


@pytest.mark.thorough
@pytest.mark.long(keep=3)
@pytest.mark.parametrize("backend", BACKENDS[1:])
@each_config
def test_logits_step_by_step_after_a_prefill(tiny, name, backend):
    assert_as_transformers(logits_of(tiny(name, backend=backend), 1, PREFILLED), name)


@pytest.mark.thorough
@pytest.mark.long(keep=2)
@pytest.mark.filterwarnings("ignore:a model axis of")
@pytest.mark.parametrize("shape", ["1x2", "1x4"])
@each_config
def test_logits_on_a_mesh(tiny, name, shape):
    assert_as_transformers(logits_of(tiny(name, mesh=mesh_of(shape))), name)


@pytest.mark.thorough
@pytest.mark.long(keep=3)
@each_config
def test_forward_gives_the_logits_and_a_gradient_and_is_saved_whole(tiny, name, tmp_path):
    model = training.init(tiny(name), optax.sgd(0.1), jax.random.key(0)).drafter

    def loss(params):
        logits = model.with_params(params).forward(jnp.array([TEXT]))[0]
        return jax.nn.log_softmax(logits)[-1, 7], logits

    gradient, logits = jax.jit(jax.grad(loss, has_aux=True))(model.params)
    assert_as_transformers(logits[:, ::STRIDE], name)
    assert all(np.isfinite(x).all() and x.any() for x in jax.device_get(jax.tree.leaves(gradient)))
    training.trainees.save(tmp_path, model, {})
    assert_as_transformers(logits_of(sj.load(tmp_path, progress=False)), name)


@pytest.mark.thorough
@pytest.mark.long(keep=2)
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
@each_config
def test_narrow_weights_stay_close(tiny, name, options):
    exact = np.array(recorded(name)["logits"])
    error = np.abs(logits_of(tiny(name, **options)) - exact)
    assert 1e-4 < np.median(error) < 0.1 * np.std(exact)  # a router may flip at a few positions


@pytest.mark.thorough
@pytest.mark.long(keep=2)
@each_config
def test_a_random_model_has_the_weights_of_a_checkpoint(tiny, name):
    made, loaded = sj.random_model(CONFIGS[name], dtype="float32"), tiny(name)
    assert jax.tree.map(jnp.shape, made.params) == jax.tree.map(jnp.shape, loaded.params)
    assert np.isfinite(found := logits_of(made)).all() and found.std() > 0


@each_config
def test_the_config_means_the_same_with_the_defaults_of_transformers_filled_in(name, tmp_path):
    ours, theirs = (
        Checkpoint(checkpoints.write(tmp_path, config, {}))._parsed.architecture
        for config in (CONFIGS[name], recorded(name)["saved"])
    )
    assert ours == theirs


class Pausing(sj.Controller):
    """Asks for no drafts in every third round."""

    reads_price = False

    def init(self, batch):
        return jnp.zeros(batch, jnp.int32)

    def limit(self, state, price):
        return jnp.where(state % 3 == 1, 0, 3)

    def observe(self, state, feedback):
        return state + 1


@pytest.mark.thorough
@pytest.mark.long(keep=2)
@each_config
def test_plain_greedy_tokens(tiny, name):
    results = sj.generate(tiny(name), PROMPTS, max_new_tokens=NEW_TOKENS, progress=False)
    assert [result.tokens for result in results] == recorded(name)["greedy"]


@pytest.mark.thorough
@pytest.mark.long(keep=5)
@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("shape", ["chain", "tree"])
@each_config
def test_speculative_greedy_tokens_in_rounds_with_and_without_drafts(tiny, name, shape, backend):
    how = {"k": Pausing(k=3)} if shape == "chain" else {"k": Pausing(), "tree": [2, 2, 1]}
    target, draft = tiny(name, backend=backend), tiny(name, noise=NEAR, backend=backend)
    decoder, rounds = sj.Decoder(target, draft=draft, **how), []
    state = sj.init(decoder, PROMPTS, jax.random.key(0), max_new_tokens=NEW_TOKENS)
    while state.running.any():
        state, info = sj.step(decoder, state)
        rounds.append(jax.device_get((info.proposed, info.accepted, info.rejected)))
    assert state.output() == recorded(name)["greedy"]
    proposed, accepted, rejected = np.swapaxes(rounds, 0, 1)
    assert proposed[0].all() and not proposed[1].any() and proposed[2].all()
    assert accepted[::3].any() and rejected[::3].any()  # each just before a round without drafts
    assert (accepted.min(axis=1) < accepted.max(axis=1)).any()


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("kind", ["early exit", "taps"])
@each_config
def test_a_drafter_that_reads_the_targets_layers_changes_no_token(tiny, name, kind):
    target = tiny(name)
    draft = Eagle3.create(target, depth=2) if kind == "taps" else EarlyExit(layers=1)
    results = sj.generate(target, PROMPTS, draft=draft, k=2, max_new_tokens=NEW_TOKENS)
    assert [result.tokens for result in results] == recorded(name)["greedy"]
    assert all(result.stats.proposed for result in results)
