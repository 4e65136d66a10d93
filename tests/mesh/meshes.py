"""Meshes of simulated devices, checkpoints whose sizes they divide, and what programs exchange."""

import math
import re

import jax
import numpy as np
from jax.sharding import Mesh

from tests.support.checkpoints import gemma, gpt2, llama, t5

SHAPES = ["2x2", "1x4", "4x1"]
PROMPTS = [[1, 2, 3, 1, 2], [9], [4, 5, 6, 7, 8, 4, 5], [200, 100], [7, 7, 7]]

_EVEN = {"vocab_size": 260, "intermediate_size": 56, "num_attention_heads": 8, "head_dim": 6}
CONFIGS = {  # with two K/V heads, four shards need copies of them
    "llama": llama(**_EVEN, attention_bias=True, mlp_bias=True, tie_word_embeddings=False),
    "gemma3": gemma(**_EVEN, num_key_value_heads=4),
    "gpt2": gpt2(n_embd=24, n_head=4, eos_token_id=257),  # four shards do not divide its vocabulary
    "t5": t5(num_heads=4, d_ff=32, vocab_size=260, feed_forward_proj="gated-gelu"),
    "odd": llama(),
}

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def mesh_of(shape, devices=None):
    sizes = tuple(map(int, shape.split("x")))
    devices = devices or jax.devices("cpu")
    return Mesh(np.reshape(devices[: math.prod(sizes)], sizes), ("data", "model"))


def shapes_in(text):
    return {tuple(map(int, dims.split(","))) for dims in re.findall(r"\w\[([\d,]+)\]", text)}


def largest_exchange(program):
    """The most numbers that one array brings to a device, in the text of a compiled program."""
    results = " ".join(result for result, _ in _COLLECTIVE.findall(program))
    return max(map(math.prod, shapes_in(results)), default=0)
