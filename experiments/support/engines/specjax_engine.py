"""This module runs specjax, with its default settings, for the side-by-side benchmark."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import specjax as sj
from support.engines import Output

_step = jax.jit(sj.step, donate_argnames="state")


class Garbled(sj.LogitsProcessor):
    """`Garbled` shifts a draft's logits to other tokens, so that its drafts are rejected.

    The draft costs as much as before, and is as confident.
    """

    def process(self, state: Any, logits: jax.Array) -> jax.Array:
        """Returns the logits rotated by half the vocabulary."""
        return jnp.roll(logits, logits.shape[1] // 2, axis=1)


class Engine:
    """An `Engine` holds the target and an int8 draft."""

    def __init__(self, target: str, draft: str) -> None:
        self.target, self.draft = sj.load(target), sj.load(draft, quantize="int8")

    def generate(self, prompt: list[int], budget: int, **options: Any) -> Output:
        """Returns the answer to one prompt. `options` are keywords of `sj.generate`."""
        (result,) = sj.generate(self.target, prompt, max_new_tokens=budget, **options)
        target, draft = map(_weight_bytes, (self.target, self.draft))
        return Output(result.tokens, result.stats.rounds * target + result.stats.proposed * draft)

    def rounds(self, prompt: list[int], k: int, count: int, **sampling: Any) -> Iterator[None]:
        """Yields after each of `count` rounds of k drafts, which no EOS cuts short."""
        decoder, budget = sj.Decoder(self.target, draft=self.draft, k=k), count * (k + 1)
        options = {"max_new_tokens": budget, "min_new_tokens": budget, **sampling}
        state = sj.init(decoder, prompt, jax.random.key(0), **options)
        for _ in range(count):
            state, _ = jax.block_until_ready(_step(decoder, state))
            yield


def _weight_bytes(model: sj.Model) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model))


def launch(target: str, draft: str) -> tuple[float, int]:
    """Runs `specjax generate`, and returns its seconds to the first token and its peak bytes."""
    command = [sys.executable, "-m", "specjax", "generate", "--target", target, "--draft", draft]
    began = time.perf_counter()
    run = subprocess.Popen([*command, "--prompt", "Why is the sky blue?"], stdout=subprocess.PIPE)
    with run.stdout as text:
        text.read(1)
        seconds = time.perf_counter() - began
        text.read()
    _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise RuntimeError("specjax generate failed")
    return seconds, usage.ru_maxrss * 1024
