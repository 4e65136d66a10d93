"""These jobs check the engine and whole models on the device. They time nothing."""

import functools
import os
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import specjax as sj
import specjax_kernels
from accelerator.jobs import K, Record, Setup, Turn
from accelerator.weights import drawn
from specjax.benchmark.model_shapes import model_shapes

# Rounding to bfloat16 may lift the second token over the first, if they are within this share of
# the top logit. After a wrong cache or mask, tokens lie below it by about the whole logit.
NEAR_TIE = 2**-5


def checker(setup: Setup, turn: Turn, *, layout: str) -> Iterator[Record]:
    """Yields the findings of `specjax check` under one layout."""
    fewer = {"vocab_size": 3, "k": 1, "samples": 2000} if setup.tiny else {}
    statuses = {"passed": "passed", "failed": "wrong", "crashed": "failed", "skipped": "not run"}
    for finding in sj.check(layout=layout, **fewer).findings:
        record = {"name": f"{finding.check}, {finding.model}", "status": statuses[finding.status]}
        yield record | {"summary" if finding.status == "passed" else "reason": finding.summary}


def greedy(
    setup: Setup,
    turn: Turn,
    *,
    backend: str | None = None,
    quantize: str | None = None,
    has_window: bool = False,
    capture: bool = False,
) -> Iterator[Record]:
    """Yields whether two layers of the target decode greedily, without drafts and with them.

    The model drafts for itself at a low temperature, so that some drafts pass and some do not.
    """
    if backend and (reason := specjax_kernels.obstacle(backend)):
        yield {"name": backend, "status": "not run", "reason": reason}
        return
    os.environ["SPECJAX_CAPTURE_LOOPS"] = str(int(capture))
    config = setup.config("target") | {"num_hidden_layers": 2}
    window, lengths, budget = (4, (2, 9), 6) if setup.tiny else (100, (2, 150, 700), 64)
    config |= {"model_type": "mistral", "sliding_window": window} if has_window else {}
    how = {"quantize": quantize or setup.quantize, "backend": backend or setup.model_backend}
    model, rng = drawn(model_shapes(config, **how), seed=0), np.random.default_rng(0)
    prompts = [rng.integers(model.card.vocab_size, size=n).tolist() for n in lengths]
    decode = functools.partial(sj.generate, model, prompts, max_new_tokens=budget, progress=False)

    plain = decode()
    yield {"name": "plain", "backend": model.backend.name, **judge(model, prompts, plain)}
    drafted = decode(draft=model, k=K, draft_temperature=0.1)
    yield {
        "name": "speculative",
        **judge(model, prompts, drafted),
        "rows_like_plain": sum(a.tokens == b.tokens for a, b in zip(plain, drafted, strict=True)),
        "proposed": sum(result.stats.proposed for result in drafted),
        "accepted": sum(result.stats.accepted for result in drafted),
    }


def judge(model: sj.Model, prompts: Sequence[list[int]], results: Sequence[sj.Result]) -> Record:
    """Returns whether every new token is the likeliest one after its own prefix, or nearly tied.

    The reference is `forward`, which has no cache and no kernel. A comparison of two outputs
    would say nothing after their first near-tie.
    """
    texts = [prompt + result.tokens for prompt, result in zip(prompts, results, strict=True)]
    longest, gaps = max(map(len, texts)), []
    for prompt, text in zip(prompts, texts, strict=True):
        row = np.pad(text, (0, longest - len(text)))
        gaps += np.asarray(_gaps(model, row))[len(prompt) - 1 : len(text) - 1].tolist()
    worst = float(np.nan_to_num(gaps, nan=1).max())
    status = "passed" if worst <= NEAR_TIE else "wrong"
    return {"status": status, "tokens": len(gaps), "error": worst, "tolerance": NEAR_TIE}


@jax.jit
def _gaps(model: sj.Model, text: Array) -> Float[Array, " positions"]:
    """Returns how far each next token's logit is below the top one, as a share of that."""
    logits = model.forward(text[None])[0, :-1]
    top, own = logits.max(axis=1), jnp.take_along_axis(logits, text[1:, None], axis=1)[:, 0]
    return (top - own) / jnp.maximum(1, jnp.abs(top))
