"""What a hybrid's cache keeps of a pass, and which commits it serves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax_models import Block, catch_up, first_cache, prefill, rewind
from specjax_models.contract.cache import from_saved, to_saved
from specjax_models.contract.versions import named_leaves
from specjax_models.files import CheckpointError
from specjax_models.nn.per_device import put_on_mesh
from tests.mesh.meshes import mesh_of
from tests.support.families import CONFIGS, STRIDE, TEXT, recorded

NAME, START, WIDTH = "qwen3_5_text", 5, 6
ROWS = np.array([TEXT] * 3, np.int32)
EXPECTED = np.array(recorded(NAME)["logits"])


@pytest.fixture(params=["auto", pytest.param("xla", marks=pytest.mark.thorough)])
def model(tiny, request):
    return tiny(NAME, backend=request.param)


def lengths(*each):
    return np.array(each * (len(ROWS) // len(each)), np.int32)


@jax.jit
def started(model):
    return prefill(model, ROWS, jnp.array(lengths(START)), drafts=WIDTH)


@jax.jit
def extend(model, cache, block):
    features, cache = model.extend(cache, block)
    return model.logits(features, block.live)[..., ::STRIDE], cache


@jax.jit
def commit(model, cache, length, path=None):
    return model.commit(cache, length, path)


def go_on(model, cache, width=WIDTH):
    """Returns the logits and the uncommitted cache after each row's next tokens of the text."""
    at = np.asarray(cache.length)[:, None] + np.arange(width)
    block = Block.chain(jnp.asarray(ROWS[0][at]), jnp.array(lengths(width)))
    logits, cache = extend(model, cache, block)
    return np.asarray(logits), cache


def assert_goes_on(model, cache, rows=slice(None)):
    at = np.asarray(cache.length)[:, None] + np.arange(WIDTH)
    np.testing.assert_allclose(go_on(model, cache)[0][rows], EXPECTED[at][rows], atol=1e-4)


def bits(cache):
    return {name: np.asarray(x).tobytes() for name, x in named_leaves(cache).items()}


def test_rows_keep_different_counts_and_a_commit_to_0_empties_a_row(model):
    cache = commit(model, go_on(model, started(model))[1], lengths(START + 1, START + WIDTH, 0))
    assert not any(x[2].any() for x in jax.tree.leaves(cache.part("recurrent")))
    assert_goes_on(model, cache)


def test_a_commit_that_adds_nothing_leaves_no_trace_of_the_pass(model):
    before = started(model)
    after = commit(model, go_on(model, before)[1], before.length)
    assert bits(after.part("recurrent")) == bits(before.part("recurrent"))


def test_the_last_pass_counts_and_a_path_picks_its_branch(model):
    cache = go_on(model, started(model))[1]
    branch, tokens = [1, 3, 4], np.full((3, WIDTH), 7, np.int32)
    tokens[:, branch] = TEXT[START : START + 3]
    visible = np.eye(WIDTH, dtype=bool)
    visible[[2, 3, 4, 4, 5], [0, 1, 1, 3, 1]] = True
    visible = np.stack([visible] * 3)
    block = Block(*map(jnp.asarray, (tokens, visible.sum(axis=2, dtype=np.int32) - 1, visible)))
    logits, cache = extend(model, cache, block)
    np.testing.assert_allclose(logits[0, branch], EXPECTED[START : START + 3], atol=1e-4)
    path = np.array([branch] * 3, np.int32)
    assert_goes_on(model, commit(model, cache, START + lengths(1, 2, 3), path))


def test_a_commit_that_goes_back_or_too_far_gives_nan_until_the_row_is_emptied(model):
    wanted = lengths(START - 1, START + WIDTH + 1, START + 2)
    cache = commit(model, go_on(model, started(model))[1], wanted)
    logits, cache = go_on(model, cache)
    assert np.isnan(logits[:2]).all()
    cache = commit(model, cache, wanted + 1)
    assert np.isnan(go_on(model, cache)[0][:2]).all()
    assert_goes_on(model, cache, rows=2)
    assert np.isnan(go_on(model, commit(model, cache, wanted + 2))[0]).all()  # with no new pass
    assert_goes_on(model, commit(model, cache, lengths(0)))


@pytest.mark.thorough
@pytest.mark.long(keep=1)
def test_a_rewind_reads_the_text_again(model):
    back = lengths(2, START, 0)
    cache = rewind(model, started(model), jnp.array(back))
    assert cache.length.tolist() == [0, START, 0]
    assert_goes_on(model, jax.jit(catch_up)(model, cache, ROWS, back))


@pytest.mark.thorough
@pytest.mark.long(keep=1)
def test_a_block_wider_than_the_room_has_room_only_until_it_is_committed(model):
    before = started(model)
    logits, cache = go_on(model, before, 68)
    np.testing.assert_allclose(logits[0], EXPECTED[START : START + 68], atol=1e-4)
    cache = commit(model, cache, START + lengths(0, 9, 60))
    assert jax.tree.map(np.shape, cache) == jax.tree.map(np.shape, before)
    assert_goes_on(model, cache)


@pytest.mark.parametrize("whole", [False, True])
def test_the_room_follows_the_drafts_and_not_the_prefill(tiny, whole):
    cache = first_cache(tiny(NAME), jnp.array(ROWS), jnp.zeros(3, int), drafts=40, whole=whole)
    assert cache.part("recurrent").updates.shape[2] == 42


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize(("source", "goal"), [("1x2", "1x4"), ("1x4", None), (None, "1x2")])
def test_a_saved_cache_moves_between_meshes(tiny, source, goal):
    first, second = (tiny(NAME, mesh=shape and mesh_of(shape)) for shape in (source, goal))
    cache, like = (
        started(first),
        jax.eval_shape(lambda model: model.empty_cache(*ROWS.shape), second),
    )
    if source:
        state = cache.part("recurrent").state
        assert state.addressable_shards[0].data.size * int(source[-1]) == state.size
    saved = to_saved(cache, jax.device_get(named_leaves(cache)))
    assert not any("updates" in name for name in saved)
    arrays = from_saved(like, saved)
    moved = jax.tree.unflatten(jax.tree.structure(like), [arrays[n] for n in named_leaves(like)])
    moved = put_on_mesh(moved, second.backend.placement) if goal else jax.device_put(moved)
    assert_goes_on(second, moved)


def test_key_heads_that_the_mesh_does_not_divide_stay_whole():
    config = CONFIGS[NAME] | {"linear_num_key_heads": 2}
    with pytest.warns(UserWarning, match="does not divide the 2 recurrent key heads"):
        model = sj.random_model(config, mesh=mesh_of("1x4"))
    assert model.delta_in.cut.row_shards == model.delta_out.cut.column_shards == 1


@pytest.mark.thorough
def test_a_model_may_have_no_attention_and_a_single_tap():
    changes = {"num_hidden_layers": 2, "linear_conv_kernel_dim": 1}
    model = sj.random_model(CONFIGS[NAME] | changes, dtype="float32")
    whole = jax.jit(lambda model: model.forward(ROWS[:1]))(model)[0, START : START + WIDTH]
    np.testing.assert_allclose(go_on(model, started(model))[0][0], whole[:, ::STRIDE], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_num_value_heads": 6}, "linear_num_value_heads = 6 is no multiple"),
        ({"layer_types": ["linear_attention"]}, "layer_types must list all 4 layers"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types = 'sliding_attention'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"attn_output_gate": False}, "attn_output_gate = False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(changes, message):
    with pytest.raises(CheckpointError, match=message):
        sj.random_model(CONFIGS[NAME] | changes)
