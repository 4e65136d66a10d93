"""On the native path, a token's logits do not depend on what shares its pass."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax as sj
from experiments.support.model_configs import QWEN3_5_4B, QWEN3_30B_A3B
from specjax_models import Block, prefill
from tests.support import families
from tests.support.trees import ancestry

pytestmark = [pytest.mark.native, pytest.mark.optimised]

PROMPT, LENGTH = 7, 47
TEXT = np.random.default_rng(0).integers(3, 200, (1, 64))
# The text runs along PATH. The other nodes are rejected drafts.
TREE, PATH = ancestry([-1, 0, 0, 1, 2, 2, 5]), np.int32([0, 2, 5, 6])

_THIN = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
_GEMMA4 = {"model_type": "gemma4_text", "vocab_size_per_layer_input": 256, "sliding_window": 20}
# XLA vectorises and splits an operation by its size, so these have the heads of real models.
REAL_HEADS = {
    "qwen3.5": QWEN3_5_4B | _THIN | {"full_attention_interval": 2},
    "qwen3-moe": QWEN3_30B_A3B | _THIN | {"moe_intermediate_size": 96},
    "gemma4": _GEMMA4 | _THIN,
    "gpt-oss": {"model_type": "gpt_oss", "num_local_experts": 32} | _THIN,
    "pythia": {"model_type": "gpt_neox", "num_attention_heads": 4} | _THIN,
}


@jax.jit
def feed(model, cache, block):
    features, cache = model.extend(cache, block)
    length = cache.length + block.live.sum(axis=1, dtype=jnp.int32)
    return model.logits(features, block.live), model.commit(cache, length)


@jax.jit
def feed_tree(model, cache, along_path):
    tokens = jnp.ones((1, len(TREE)), jnp.int32).at[:, PATH].set(along_path)
    block = Block(tokens, jnp.int32(TREE.sum(axis=1) - 1)[None], jnp.array(TREE)[None])
    features, cache = model.extend(cache, block)
    cache = model.commit(cache, cache.length + len(PATH), jnp.array(PATH)[None])
    return model.logits(features, block.live)[0, PATH], cache


def logits_in_trees(model):
    cache, found = jax.jit(prefill)(model, jnp.array(TEXT), jnp.full(1, PROMPT)), []
    for start in range(PROMPT, LENGTH, len(PATH)):
        logits, cache = feed_tree(model, cache, TEXT[:, start : start + len(PATH)])
        found.append(logits)
    return np.concatenate(found)


def logits_in_blocks(model, width, batch=1):
    text = jnp.tile(TEXT, (batch, 1))
    cache, found = jax.jit(prefill)(model, text, jnp.full(batch, PROMPT)), []
    for _ in range(PROMPT, LENGTH, width):
        block = Block.window(text, cache.length, jnp.full(batch, LENGTH), width)
        logits, cache = feed(model, cache, block)
        found.append(logits[-1])
    return np.concatenate(found)[: LENGTH - PROMPT]


def assert_same_bits(source):
    if isinstance(source, dict):
        model = sj.random_model(source, backend="native")
    else:
        model = sj.load(source, dtype="bfloat16", backend="native", progress=False)
    alone = logits_in_blocks(model, 1)
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(logits_in_trees(model), alone)
    for width, batch in (5, 1), (33, 3):
        np.testing.assert_array_equal(logits_in_blocks(model, width, batch), alone)


def assert_same_bits_with_users_flags(sources):
    """It runs in a process of its own, since the tests change XLA's flags."""
    script = f"from {__name__} import *\nfor each in {sources}: assert_same_bits(each)"
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_token_gets_the_same_bits_at_any_width(folder):
    assert_same_bits(folder("llama"))


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("names", ["gemma3", "flan-t5 llama gpt2 qwen3-windows"])
def test_every_family_gives_the_same_bits_at_any_width(folder, names):
    assert_same_bits_with_users_flags([str(folder(name)) for name in names.split()])


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("name", families.CONFIGS)
def test_the_newer_families_give_the_same_bits_at_any_width(folder, name):
    assert_same_bits_with_users_flags([str(folder(name))])


@pytest.mark.thorough
@pytest.mark.long(keep=1)
@pytest.mark.parametrize("name", REAL_HEADS)
def test_heads_of_real_sizes_give_the_same_bits_at_any_width(name):
    assert_same_bits_with_users_flags([REAL_HEADS[name]])


@pytest.mark.long(keep=1)
@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"])
def test_real_models_give_the_same_bits_at_any_width(name):
    assert_same_bits(name)
