"""These jobs check the kernels, the engine and whole models on the device. They time nothing."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from support import kernel_cases as cases

import specjax as sj
import specjax_kernels
from accelerator.jobs import K, Record, Setup, Turn
from accelerator.weights import drawn
from specjax.benchmark.model_shapes import model_shapes

# Rounding to bfloat16 may lift the second token over the first, if they are within this share of
# the top logit. After a wrong cache or mask, tokens lie below it by about the whole logit.
NEAR_TIE = 2**-5

Cache = Float[Array, "batch layers kv_heads capacity dim"]


def kernels(setup: Setup, turn: Turn, *, backend: str) -> Iterator[Record]:
    """Yields a record of each comparison of one back end's kernels with plain JAX."""
    if reason := specjax_kernels.obstacle(backend):
        yield {"name": backend, "status": "not run", "reason": reason}
        return
    toy = {"context": 200, "heads": 2, "kv_heads": 1, "dim": 64} if setup.tiny else {}
    chain = cases.Attention(batch=2 if setup.tiny else 3, ragged=True, **toy)
    shapes = {"four drafts": {}}
    if not setup.tiny:
        shapes |= {"one token": {"width": 1}, "heads of 64": {"width": 2, "dim": 64}}
        shapes |= {"a tree": {"width": 32, "tree": True}, "a prefill": {"width": 256}}

    def checked(name: str, case: cases.Case, error: Callable[..., float], *rest: object) -> Record:
        try:
            found = error(case, backend, *rest)
        except Exception as refusal:  # each compiler has errors of its own
            return {"name": name, "status": "failed", "reason": cases.summary(refusal)}
        status = "passed" if found <= case.tolerance else "wrong"
        return {"name": name, "status": status, "error": found, "tolerance": case.tolerance}

    for name, changes in shapes.items():
        case = dataclasses.replace(chain, **changes)
        yield checked(f"attention with NaN tails, {name}", case, _attention_error)
        yield checked(f"attention over a ring, {name}", case, _ring_error)
    for vocab in (300,) if setup.tiny else (128_256, 50_257):
        yield checked(f"sampling from {vocab:,} tokens", cases.Residual(8, vocab), _sampling_error)
    turn()
    size = 2**16 if setup.tiny else 2**32
    yield checked(f"attention past byte {size:,} of a cache", chain, _attention_error, size)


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


def _attention(backend: str, **options: bool) -> Callable[..., Array]:
    attend = specjax_kernels.verification_attention
    return jax.jit(functools.partial(attend, backend=backend, **options))


def _with_nan(cache: Cache, is_kept: Array) -> Cache:
    return jnp.where(is_kept[:, None, None, :, None], cache, jnp.nan)


def _attention_error(case: cases.Attention, backend: str, offset: int = 0) -> float:
    """Returns the kernel's error with NaN after each row, and `offset` bytes of NaN before all."""
    queries, keys, values, lengths, visible = case.inputs()
    expected = _attention("xla")(queries, keys, values, lengths, visible)
    is_written = jnp.arange(case.capacity)[None, :] < lengths[:, None] + case.width
    rows = -(-offset // keys[0].nbytes)

    @functools.partial(jax.jit, static_argnums=1)
    def after(x: Array, fill: float) -> Array:
        return jnp.pad(x, [(rows, 0), *[(0, 0)] * (x.ndim - 1)], constant_values=fill)

    caches = (after(_with_nan(cache, is_written), np.nan) for cache in (keys, values))
    found = _attention(backend)(after(queries, 0), *caches, after(lengths, 0), after(visible, 0))
    return case.error(found[rows:], expected)


def _ring_error(case: cases.Attention, backend: str) -> float:
    """Returns the kernel's error on a ring that holds a window, against the whole text's cache."""
    queries, keys, values, lengths, visible = case.inputs()
    size = min(1024, case.capacity // 2)
    starts = jnp.maximum(0, lengths[:, None] + visible.sum(axis=2) - size // 2)
    expected = _attention("xla")(queries, keys, values, lengths, visible, starts=starts)
    first, places = starts.min(axis=1, keepdims=True), jnp.arange(size)[None, :]
    slots = first + (places - first) % size
    rings = (
        _with_nan(
            jnp.take_along_axis(cache, slots[:, None, None, :, None], axis=3),
            slots < lengths[:, None] + case.width,
        )
        for cache in (keys, values)
    )
    found = _attention(backend, ring=True)(queries, *rings, lengths, visible, starts=starts)
    return case.error(found, expected)


def _sampling_error(case: cases.Residual, backend: str) -> float:
    """Returns the share of tokens that differ: with q dense, a point or absent, and with p cut."""
    (sample, (keys, p, q)), (reference, _) = case.call(backend), case.call("xla")
    pairs = [(p, q), (p, p.argmax(axis=1)), (p, None), (jnp.where(p > 2, p, -jnp.inf), q)]
    sample, reference = jax.jit(sample), jax.jit(reference)
    return max(case.error(sample(keys, *pair), reference(keys, *pair)) for pair in pairs)
