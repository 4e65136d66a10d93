"""Each family's config and logits against transformers."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from specjax_models import Block, prefill
from specjax_models.checkpoints.loading import Checkpoint
from specjax_models.encoder_decoder import buckets
from specjax_models.nn.architecture import Encoder
from tests import golden
from tests.support import families
from tests.support.checkpoints import (
    FAMILIES,
    FULL,
    SLIDING,
    gemma,
    llama,
    random_tensors,
    t5,
    write,
)
from tests.support.tiers import grid
from tests.support.trees import ancestry
from tests.support.weights import assert_same_weights

GOLDEN = golden.read("families")
TEXT, SOURCE = GOLDEN["text"], GOLDEN["source"]
CAPACITY = 150  # no multiple of a chunk
USUAL = ["qwen2", "qwen3", "mistral", "gemma3", "t5", "flan-t5"]
BACKENDS = ["auto", "xla", "pallas-tpu-interpret", "pallas-triton-interpret"]


@jax.jit
def score(model, cache, block):
    features, cache = model.extend(cache, block)
    return model.logits(features, block.live)[0], cache


def start(model, fed=0, capacity=CAPACITY):
    """A cache that holds the source, if the model takes one, and `fed` tokens of the text."""
    source = TEXT[:SOURCE] if model.card.is_encoder_decoder else []
    text = jnp.array([[*source, *TEXT, *[0] * capacity][:capacity]])
    ends = jnp.array([len(source) + fed]), jnp.array([len(source) + 1])
    return jax.jit(prefill)(model, text, *ends)


def logits(model, tokens=TEXT):
    padded = jnp.array([[*tokens, *[0] * (len(TEXT) - len(tokens))]])
    cache = start(model) if model.card.is_encoder_decoder else model.empty_cache(1, CAPACITY)
    return score(model, cache, Block.chain(padded, jnp.array([len(tokens)])))[0][: len(tokens)]


@pytest.mark.long(keep=5)
@pytest.mark.parametrize(
    ("name", "backend"),
    grid(FAMILIES, BACKENDS, quick=lambda name, b: name in USUAL and b == "auto"),
)
def test_logits_match_transformers(tiny, name, backend):
    actual = logits(tiny(name, backend=backend))[::23, ::16]
    np.testing.assert_allclose(actual, GOLDEN["logits"][name], atol=1e-4)


@pytest.mark.long(keep=1)
@pytest.mark.parametrize(
    ("name", "backend"),
    grid(
        ["gemma3", "mistral", "flan-t5"],
        BACKENDS,
        quick=lambda name, b: name != "mistral" and b == "auto",
    ),
)
def test_windows_and_distances_in_a_tree_go_by_position(tiny, name, backend):
    model, parents = tiny(name, backend=backend), [-1, 0, 0, 0, 1, 2, 3, 6, 4, 7, 9, 10]
    tokens, visible = np.arange(20, 32), ancestry(parents)
    block = Block(tokens[None], visible.sum(axis=1, dtype="int32")[None] - 1, visible[None])
    scores, cache = score(model, start(model, fed=9), block)
    for leaf in 5, 8, 11:
        expected = logits(model, [*TEXT[:9], *tokens[visible[leaf]]])[9:]
        np.testing.assert_allclose(scores[visible[leaf]], expected, atol=1e-4)

    cache = model.commit(cache, cache.length + 4, jnp.array([[0, 3, 6, 7]]))
    expected = logits(model, [*TEXT[:9], 20, 23, 26, 27, 20])[-1]
    np.testing.assert_allclose(score(model, cache, block)[0][0], expected, atol=1e-4)


@pytest.mark.long(keep=1)
@pytest.mark.thorough
@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_source_is_encoded_alike_in_any_row_and_capacity(tiny, backend):
    model = tiny("flan-t5", backend=backend)
    alone = start(model, capacity=70)
    text = jnp.array([[9] * 300, [*TEXT, *[5] * 230], [8] * 300])
    among = jax.jit(prefill)(model, text, jnp.array([299, SOURCE, 0]))
    assert among.length.tolist() == among.source.tolist() == [299, SOURCE, 0]
    for a, b in (alone.keys, among.keys), (alone.values, among.values):
        np.testing.assert_allclose(a[0], b[1, :, :, :70], atol=1e-5)
        assert np.isfinite(b).all() and not b[2].any()


@pytest.mark.thorough
def test_the_encoders_memory_is_linear_in_the_capacity(tiny):
    def scratch(capacity):
        text, end = jnp.zeros((1, capacity), "int32"), jnp.array([5])
        compiled = jax.jit(prefill).lower(tiny("t5"), text, end).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 8.5 * scratch(1024)


@pytest.mark.long(keep=1)
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gemma3", "flan-t5"])
def test_narrow_weights_stay_close(tiny, name):
    exact = logits(tiny(name))
    for options in {"dtype": "bfloat16"}, {"quantize": "int8"}:
        model = tiny(name, **options)
        assert model.card.dtype in options.values()
        assert 0 < np.std(logits(model) - exact) < 0.1 * np.std(exact)


@pytest.mark.parametrize("table", GOLDEN["buckets"], ids=lambda table: table["buckets"])
def test_every_distance_gets_the_bucket_of_transformers(table):
    encoder, offsets = Encoder(1, table["buckets"], table["max_distance"]), np.arange(-300, 301)
    assert buckets(offsets, encoder, causal=False).tolist() == table["encoder"]
    assert buckets(offsets, encoder, causal=True).tolist() == table["decoder"]


@pytest.fixture
def opened(tmp_path):
    """A checkpoint with a config and no weights."""
    return lambda config, **files: Checkpoint(write(tmp_path, config, {}, **files))


@pytest.mark.parametrize("kind", GOLDEN["defaults"])
def test_absent_fields_get_the_defaults_of_transformers(opened, kind):
    guessed = {} if kind.startswith(("t5", "gemma")) else {"eos_token_id": None}  # but no EOS
    bare, full = opened({"model_type": kind}), opened(GOLDEN["defaults"][kind] | guessed)
    assert (bare._parsed.architecture, bare.card) == (full._parsed.architecture, full.card)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_config_that_transformers_saved_again_means_the_same(opened, name):
    # It calls every T5 tied, and then stores the head that differs.
    untied = functools.partial(dataclasses.replace, tied_head=False)
    old, new = opened(FAMILIES[name]), opened(GOLDEN["saved"][name])
    assert (untied(old._parsed.architecture), old.card) == (
        untied(new._parsed.architecture),
        new.card,
    )


@pytest.mark.parametrize(
    ("fields", "windows", "kv_heads"),
    [
        ({"model_type": "mistral"}, {4096}, 8),
        ({"model_type": "mistral", "sliding_window": None, "num_key_value_heads": None}, set(), 32),
        ({"model_type": "mistral", "sliding_window": 131_072}, set(), 8),
        ({"model_type": "llama", "sliding_window": 4096}, set(), 32),
        ({"model_type": "qwen2", "sliding_window": 9}, set(), 32),
        ({"model_type": "qwen2", "use_sliding_window": True}, {4096, 32_768}, 32),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 0}, {4096}, 32),
        ({"model_type": "qwen3", "use_sliding_window": True, "sliding_window": None}, set(), 32),
    ],
)
def test_a_null_or_a_switch_turns_the_window_off(opened, fields, windows, kv_heads):
    found = opened(fields)._parsed.architecture
    assert (set(found.windows or ()), found.kv_heads) == (windows, kv_heads)


@pytest.mark.parametrize(("factor", "context"), [(4, 131_072), (1.125, 40_960)])
def test_yarn_stretches_the_context_but_never_shortens_it(opened, factor, context):
    yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 32_768}
    config = llama(model_type="qwen3", max_position_embeddings=40_960, rope_scaling=yarn)
    assert opened(config).card.context_length == context


def test_yarn_that_is_added_to_a_config_may_not_hide_its_rope_theta(opened):
    yarn, base = {"rope_type": "yarn", "factor": 4}, {"rope_theta": 123_456}
    with pytest.raises(sj.CheckpointError, match="hides rope_parameters, with its rope_theta"):
        opened(llama(rope_parameters=base, rope_scaling=yarn))
    meant = opened(llama(rope_parameters=base | yarn))._parsed.architecture
    for restated in {"rope_scaling": yarn | base}, {"rope_scaling": yarn} | base:
        assert opened(llama(rope_parameters=base, **restated))._parsed.architecture == meant


def test_gpt_neox_loads_with_old_buffers_and_under_either_name_of_its_head(tiny, tmp_path):
    tensors = families.random_tensors("gpt-neox")
    tensors["lm_head.weight"] = tensors.pop("embed_out.weight")
    for buffer in "bias", "masked_bias", "rotary_emb.inv_freq":
        tensors[f"gpt_neox.layers.1.attention.{buffer}"] = np.ones(3, "u1")
    model = sj.load(write(tmp_path, families.CONFIGS["gpt-neox"], tensors))
    assert_same_weights(model, tiny("gpt-neox"))


def test_gemma_reads_the_old_name_of_the_scaling_type(opened):
    new = opened(FAMILIES["gemma3"])
    old = opened(FAMILIES["gemma3"] | {"rope_scaling": {"type": "linear", "factor": 8}})
    assert old._parsed.architecture == new._parsed.architecture


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (llama(is_causal=False), "is_causal = False"),
        (llama(per_layer_config={"1": {"hidden_act": "relu"}}), "per_layer_config"),
        (llama(attention_chunk_size=8), "attention_chunk_size"),
        (llama(sliding_window=8), "sliding_window, which is not supported"),
        (llama(model_type="qwen2", rope_scaling={"type": "longrope"}), "rope_type = 'longrope'"),
        (gemma(rope_scaling={"type": "yarn", "factor": 2}), "rope_type = 'yarn'"),
        (llama(model_type="qwen3", rope_parameters={FULL: {}}), "rope_parameters by layer type"),
        (llama(model_type="qwen2", layer_types=[FULL, SLIDING]), "use_sliding_window = False"),
        (llama(model_type="qwen3", layer_types=[FULL]), "layer_types must list all 2"),
        (llama(model_type="mistral", layer_types=[FULL, "linear"]), "layer_types = 'linear'"),
        (llama(model_type="mistral", sliding_window=0), "sliding_window = 0"),
        (gemma(sliding_window=None), "has no sliding_window"),
        (gemma(attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (gemma(use_bidirectional_attention=True), "use_bidirectional_attention"),
        (gemma(hidden_activation="mish"), "hidden_activation = 'mish'"),
        (gemma(rope_parameters={"rope_theta": 10}), "rope_parameters may hold only"),
        (gemma(rope_parameters={SLIDING: {"rope_type": "dynamic"}}), "rope_type = 'dynamic'"),
        (gemma(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ({"model_type": "gemma3", "text_config": FAMILIES["gemma3"]}, "final_logit_softcapping"),
        (llama(rope_scaling={"type": "yarn", "truncate": 0}), "truncate = 0"),
        (llama(rope_theta=1, rope_scaling={"type": "yarn"}), "rope_theta = 1"),
        (llama(model_type="smollm3", no_rope_layers=[1]), "no_rope_layers must give 0 or 1 for 2"),
        (llama(model_type="smollm3", layer_types=[FULL, SLIDING]), "use_sliding_window = False"),
        (llama(model_type="gpt_neox", rotary_pct=0.5), "even number of rotated dimensions: 3"),
        (llama(model_type="gpt_neox", rotary_pct=2), "partial_rotary_factor = 2"),
        (llama(model_type="gpt_neox", num_attention_heads=5), "5 heads do not divide"),
        (llama(model_type="gpt_neox", head_dim=8), "head_dim = 8"),
        (t5(feed_forward_proj="gated-mish"), "feed_forward_proj = 'gated-mish'"),
        (t5(dense_act_fn="mish"), "dense_act_fn = 'mish'"),
        (t5(is_encoder_decoder=False), "is_encoder_decoder"),
        (t5(relative_attention_max_distance=16), "relative_attention_max_distance"),
        (t5(decoder_start_token_id=258), "decoder_start_token_id = 258"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(opened, config, message):
    with pytest.raises(sj.CheckpointError, match=message):
        opened(config)


def test_the_start_token_comes_from_either_config_or_is_the_padding(opened):
    assert opened(t5(decoder_start_token_id=None, pad_token_id=3)).card.decoder_start_id == 3
    assert opened(t5(decoder_start_token_id=4)).card.decoder_start_id == 4
    assert opened(t5(), generation_config={"decoder_start_token_id": 5}).card.decoder_start_id == 5
    assert opened(llama(decoder_start_token_id=4)).card.decoder_start_id is None
    assert opened(t5()).card.is_encoder_decoder and not opened(llama()).card.is_encoder_decoder


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("gemma3-with-vision", "language_model.model.", "model.language_model."),
        ("t5", "shared", "decoder.embed_tokens"),
        ("t5", "shared", "lm_head"),
    ],
)
def test_tensors_load_under_their_other_names(tiny, tmp_path, name, old, new):
    tensors = {k.replace(old, new): v for k, v in random_tensors(FAMILIES[name]).items()}
    assert_same_weights(sj.load(write(tmp_path, FAMILIES[name], tensors)), tiny(name))


def test_an_untied_t5_needs_its_head(tmp_path):
    write(tmp_path, t5(tie_word_embeddings=False), random_tensors(t5()))
    with pytest.raises(sj.CheckpointError, match="no tensor lm_head"):
        sj.load(tmp_path)
