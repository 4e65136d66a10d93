"""This job trains a target and a draft on Python's own sources, and decodes with them.

It shows exactness and acceptance from end to end. Launches take most of the time at this size, so
its speed-up does not predict a large model's.
"""

import dataclasses
import functools
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import optax

import specjax as sj
from accelerator.correctness import judge
from accelerator.jobs import K, Record, Setup, Turn
from specjax import training
from specjax.benchmark.model_shapes import model_shapes


@dataclasses.dataclass(frozen=True)
class Sizes:
    """`Sizes` holds each model's layers and width, and the amounts of training and decoding."""

    target: tuple[int, int] = (12, 768)  # 92 million weights
    draft: tuple[int, int] = (1, 256)
    length: int = 256  # bytes in a row
    batch: int = 32
    steps: int = 500
    prompts: int = 8


TINY = Sizes(target=(2, 32), draft=(1, 32), length=16, batch=8, steps=20, prompts=2)


def train_and_decode(setup: Setup, turn: Turn) -> Iterator[Record]:
    """Yields both models' held-out scores, and then each method's exactness and measured speed."""
    sizes = TINY if setup.tiny else Sizes()
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(path.read_bytes() for path in sources), np.uint8)
    rows = text[: len(text) - len(text) % sizes.length].reshape(-1, sizes.length).astype(np.int32)
    held_out, rows = np.split(np.random.default_rng(0).permutation(rows), [sizes.batch])
    batches = np.resize(rows, (sizes.steps, sizes.batch, sizes.length))
    turn()

    trained: list[sj.Model] = []
    for role, (layers, width), rate in ("target", sizes.target, 1e-3), ("draft", sizes.draft, 3e-3):
        model = training.language_model(layers=layers, width=width, context_length=sizes.length)
        teacher = trained[0] if trained else None
        schedule = optax.warmup_cosine_decay_schedule(0, rate, sizes.steps // 10, sizes.steps)
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
        state = training.init(model, optimizer, jax.random.key(0))
        step = functools.partial(training.train_step, optimizer=optimizer)
        before = float(step(state, teacher, held_out)[1].loss)  # its update is dropped
        for batch in batches:
            state, _ = jax.block_until_ready(step(state, teacher, batch))
        after = float(step(state, teacher, held_out)[1].loss)
        record = {"name": f"training the {role}", "held_out_loss": [before, after]}
        yield record | {"status": "passed" if after < before else "failed"}
        trained.append(state.drafter)

    target, draft = (_for_decoding(model, setup.model_backend) for model in trained)
    prompts = held_out[: sizes.prompts, : sizes.length // 4].tolist()
    yield from _decode(target, draft, prompts, sizes.length // 2)


def _for_decoding(model: sj.Model, backend: str) -> sj.Model:
    """Returns a trained model in bfloat16 on a back end, with no checkpoint in between."""
    shapes, trained, params = model_shapes(model.card.config, backend=backend), model.params, {}
    for name, like in shapes.params.items():
        stack, _, layer = name.rstrip("]").partition("[")  # a back end may unstack the layers
        weight = trained[name] if name in trained else trained[stack][int(layer)][None]
        params[name] = weight.astype(like.dtype)
    return shapes.with_params(params, version=0)


def _decode(
    target: sj.Model, draft: sj.Model, prompts: list[list[int]], budget: int
) -> Iterator[Record]:
    """Yields the time for a token of `generate` at batch size 1, by method and temperature."""
    options = {"max_new_tokens": budget, "batch_size": 1, "progress": False}
    methods = {"plain": {}, "four drafts": {"draft": draft, "k": K}, "default": {"draft": draft}}
    plain = {}
    for name, method in methods.items():
        decode = functools.partial(sj.generate, target, **options, **method)
        decode(prompts[:1])
        for temperature in 0.0, 1.0:
            results = decode(prompts, temperature=temperature)
            if temperature == 0:
                yield {"name": f"{name}, greedy tokens", **judge(target, prompts, results)}
            tokens, rounds, seconds = (
                sum(getattr(result.stats, field) for result in results)
                for field in ("new_tokens", "rounds", "seconds")
            )
            yield {
                "name": f"{name}, a token at temperature {temperature:g}",
                "status": "timed",
                "seconds": seconds / tokens,
                "tokens_per_round": tokens / rounds,
                "speedup": plain.setdefault(temperature, seconds / tokens) / (seconds / tokens),
                "text": bytes(results[0].tokens).decode(errors="replace"),
            }
