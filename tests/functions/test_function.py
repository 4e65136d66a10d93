"""`from_function`, against naive loops over `apply`."""

import json
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from flax import nnx

import specjax as sj
from specjax_models import prefill
from tests.functions import networks
from tests.functions.networks import (
    CONTEXT,
    PROMPTS,
    SIZES,
    VOCAB,
    cached,
    greedy,
    uncached,
    weights,
)
from tests.support.checkpoints import byte_tokenizer

thorough = pytest.mark.thorough


@pytest.mark.long(keep=0)
@pytest.mark.parametrize(
    ("target", "draft", "options"),
    [
        (uncached, cached, {"tree": [2, 2]}),
        pytest.param(
            cached, uncached, {"tree": [2], "layout": "retained_frontier"}, marks=thorough
        ),
    ],
)
def test_speculation_gives_the_tokens_of_a_naive_loop_to_the_end_of_the_context(
    target, draft, options
):
    found = sj.rollout(target(), PROMPTS, draft=draft(noise=0.2), **{"k": 4} | options)
    assert found.output() == [greedy(p, CONTEXT, weights()) for p in PROMPTS]
    assert 0 < found.accepted.sum() < found.tested.sum()


@pytest.mark.long(keep=1)
@thorough
@pytest.mark.parametrize("draft", ["lookahead", "smaller"])
def test_probes_and_a_draft_with_fewer_ids_and_positions(draft):
    def smaller(params, tokens):
        assert tokens.shape[1] <= 12
        return networks.apply(params, tokens)[..., :8]

    if draft == "smaller":
        draft = sj.from_function(smaller, weights(), vocab_size=8, context_length=12)
    found = sj.rollout(uncached(), PROMPTS, draft=draft, k=4)
    assert found.output() == [greedy(p, CONTEXT, weights()) for p in PROMPTS]
    assert found.accepted.sum() > 0


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(VOCAB)(jnp.sin(9 * nn.Embed(VOCAB, 8)(tokens).cumsum(axis=1)))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = nnx.Embed(VOCAB, 8, rngs=rngs), nnx.Linear(8, VOCAB, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.dropout(jnp.sin(9 * self.embed(tokens).cumsum(axis=1))))


@thorough
def test_a_linen_target_with_an_nnx_draft_past_the_first_capacity():
    module = Linen()
    variables = module.init(jax.random.key(0), jnp.zeros((1, 2), int))
    target = sj.from_function(module.apply, variables, vocab_size=VOCAB)
    graph, state = nnx.split(Nnx(nnx.Rngs(0)))
    draft = sj.from_function(lambda s, x: nnx.merge(graph, s)(x), state, vocab_size=VOCAB)
    (result,) = sj.generate(target, [1, 2], draft=draft, k=4, max_new_tokens=270)
    logits = module.apply(variables, jnp.array([[1, 2, *result.tokens]]))
    assert logits[0, 1:-1].argmax(axis=1).tolist() == result.tokens
    assert result.text == ""


def test_an_nnx_module_serves_as_params_and_a_later_update_in_place_does_not_reach_it():
    module, tokens = Nnx(nnx.Rngs(0)), jnp.array([[1, 2, 3]])
    model = sj.from_function(Nnx.__call__, module, vocab_size=VOCAB)
    before = module(tokens)
    module.head.bias[...] += 1
    np.testing.assert_allclose(model.forward(tokens), before)
    np.testing.assert_allclose(model.with_params(module).forward(tokens), before + 1, atol=1e-6)


@pytest.mark.parametrize("make", [uncached, cached])
def test_a_packed_block_holds_separate_texts(make):
    tokens, requests = jnp.array([[3, 7, 1, -1, 8, 4]]), jnp.array([[0, 1, 0, -1, 1, 0]])

    @jax.jit
    def score(model):
        block = sj.Block.packed(tokens, requests)
        return model.logits(model.extend(model.empty_cache(1, 8), block)[0], block.live)[0]

    logits = np.asarray(score(make()))
    assert np.isfinite(logits).all()
    for places, text in ([0, 2, 5], [3, 1, 4]), ([1, 4], [7, 8]):
        expected = networks.logits_after(text, weights())
        np.testing.assert_allclose(logits[places], expected, atol=1e-5)


def test_without_a_cache_a_prefill_takes_no_pass_a_chain_one_and_a_tree_one_a_leaf():
    passes = []

    def counted(params, tokens):
        def note(same):
            passes.append(None)
            return same

        return networks.apply(params, jax.pure_callback(note, tokens, tokens))

    model = sj.from_function(counted, weights(), **SIZES)
    state = jax.jit(prefill)(model, jnp.ones((1, CONTEXT), int), jnp.array([20]))
    chain = sj.Block.chain(jnp.ones((1, 4), int), jnp.array([4]))
    visible = np.array([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]]], bool)
    tree = sj.Block(chain.tokens, jnp.array([[0, 1, 1, 2]]), visible)
    counts, extend = [], jax.jit(type(model).extend)
    for block in None, chain, tree:
        jax.block_until_ready(extend(model, state, block) if block else state)
        counts.append(len(passes) - sum(counts))
    assert counts == [0, 1, 2]


def test_forward_is_differentiable_and_head_and_embed_take_any_rows():
    model, tokens = cached(), jnp.array([[1, 2, 3]])
    found = jax.jit(jax.grad(lambda p: model.replace(params=p).forward(tokens).sum()))(weights())
    expected = jax.jit(jax.grad(lambda p: networks.apply(p, tokens).sum()))(weights())
    np.testing.assert_allclose(found["q"], expected["q"], atol=1e-6)
    assert (model.card.width, model.card.layers, uncached().card.width) == (16, None, None)
    for shape in (), (3,), (2, 3, 4):
        logits = jax.eval_shape(lambda x: model.logits(model.embed(x), x > 0), np.ones(shape, int))
        assert logits.shape == (*shape, VOCAB)


def test_a_tokenizer_comes_from_an_object_a_file_a_folder_or_a_model(tiny, folder):
    codec = tokenizers.Tokenizer.from_str(json.dumps(byte_tokenizer()))
    loaded = tiny().card.tokenizer
    eos, eos_id = next(iter(loaded.special_ids.items()))
    fast = types.SimpleNamespace(
        backend_tokenizer=codec,
        chat_template="{{ messages[0].content }}!",
        special_tokens_map={"eos_token": eos, "additional_special_tokens": []},
    )

    def card(source):
        def apply(params, tokens):
            return jax.nn.one_hot(tokens, 300)

        return sj.from_function(apply, {}, vocab_size=300, tokenizer=source).card

    for source in codec, fast, loaded, folder("llama"), str(folder("llama") / "tokenizer.json"):
        assert card(source).tokenizer.encode("hé") == loaded.encode("hé")
    assert card(folder("llama")).tokenizer == loaded
    assert (card(fast).eos_ids, card(codec).eos_ids) == ((eos_id,), ())
    chat = card(fast).tokenizer.encode_chat([{"role": "user", "content": "a"}])
    assert chat == loaded.encode("a!", special=False)


@thorough
def test_a_model_without_a_tokenizer_drafts_for_a_checkpoint_and_one_with_it_writes_text(tiny):
    loaded = tiny(backend="xla")

    def apply(model, tokens):
        block = sj.Block.chain(tokens, jnp.full(len(tokens), tokens.shape[1]))
        return model.logits(model.extend(model.empty_cache(*tokens.shape), block)[0], block.live)

    sizes = {"vocab_size": loaded.card.vocab_size, "context_length": 128}
    bare = sj.from_function(apply, loaded, **sizes)
    whole = sj.from_function(apply, loaded, tokenizer=loaded.card.tokenizer, **sizes)
    (first,) = sj.generate(loaded, "hi", draft=bare, k=4, max_new_tokens=9)
    (second,) = sj.generate(whole, "hi", max_new_tokens=9)
    assert (first.drafter, first.stats.acceptance) == ("model", 1)
    assert first.text == second.text != ""


@pytest.mark.parametrize(
    "options",
    [
        {"prompts": "text"},
        {"prompts": "long" * 99},
        {"prompts": [{"role": "user", "content": "text"}]},
        {"stop": "x"},
        {"regex": "x"},
        {"json_schema": {}},
    ],
)
def test_text_needs_a_tokenizer(options):
    with pytest.raises(ValueError, match="needs a tokenizer"):
        sj.generate(uncached(), **{"prompts": [1]} | options)


def extending(change):
    return {"extend": lambda *given: change(*networks.extend(*given))}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"vocab_size": 13}, r"head gave float32\[2, 32, 12\].*vocab_size"),
        ({"vocab_size": 0}, "vocab_size must be an integer"),
        ({"head": None, "embed": None}, r"apply gave float32\[2, 32, 16\]"),
        ({"apply": lambda p, x: (x, x)}, "apply must return one array, not a tuple"),
        ({"apply": lambda p, x: networks.features(p, x)[:, -1]}, r"apply gave float32\[2, 16\]"),
        ({"apply": None}, "apply must be a function"),
        ({"params": {"a": "b"}}, "pytree of arrays, and a is 'b'"),
        ({"context_length": None}, "give its context_length"),
        ({"context_length": 1.5}, "context_length must be an integer"),
        ({"eos_ids": [1, 12]}, "eos_ids must be an integer from 0 to 11"),
        ({"version": -1}, "version must be"),
        ({"tokenizer": 3}, "tokenizer must be one of"),
        ({"tokenizer": "missing/tokenizer.json"}, "tokenizer.json': no such file"),
        ({"head": None}, "`embed` is of no use without `head`"),
        ({"cache": None}, "`extend` is of no use without `cache`"),
        ({"embed": lambda p, x: jax.nn.one_hot(x, 3)}, "as wide as the features"),
        ({"cache": lambda b, c: {"kv": jnp.zeros((2, b, c))}}, "cache's kv has shape"),
        ({"cache": lambda b, c: {"ssm": jnp.zeros((b, 8))}}, "cache's ssm has shape"),
        ({"cache": lambda b, c: [jnp.zeros((b, c, c))]}, "cache's 0 has shape"),
        ({"cache": lambda b, c: ()}, "must give arrays"),
        ({"cache": lambda b, c: dict.fromkeys("kv", jnp.zeros((b, c, 2, 8)))}, "slots.write got"),
        (extending(lambda x, cache: x), "its output and the cache"),
        (extending(lambda x, cache: (x[:, -1:], cache)), "extend gave"),
        (extending(lambda x, cache: (x, {"k": cache["k"]})), "cache like the one it got.*'v'"),
    ],
)
def test_a_fault_is_refused_at_once_with_its_cause(keywords, message):
    parts = {name: getattr(networks, name) for name in ("cache", "extend", "head", "embed")}
    usual = {"apply": networks.features, "params": weights(), **SIZES, **parts}
    with pytest.raises((ValueError, TypeError, AssertionError), match=message):
        sj.from_function(**usual | keywords)
