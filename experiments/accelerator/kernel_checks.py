"""These jobs compare the kernels with plain JAX on the device. They time nothing."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from support import kernel_cases as cases

import specjax_kernels
from accelerator.jobs import Record, Setup, Turn

Cache = Float[Array, "batch layers kv_heads capacity dim"]


def compare(setup: Setup, turn: Turn, *, backend: str) -> Iterator[Record]:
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
    yield checked("writing", chain, _writing_error, 1)
    yield checked("writing to a ring", chain, _writing_error, 1, True)
    for vocab in (300,) if setup.tiny else (128_256, 50_257):
        yield checked(f"sampling from {vocab:,} tokens", cases.Residual(8, vocab), _sampling_error)
    turn()
    size = 2**16 if setup.tiny else 2**32
    yield checked(f"attention past byte {size:,} of a cache", chain, _attention_error, size)
    yield checked(f"writing past byte {size:,} of a cache", chain, _writing_error, size)


def _attention(backend: str, **options: bool) -> Callable[..., Array]:
    attend = specjax_kernels.verification_attention
    return jax.jit(functools.partial(attend, backend=backend, **options))


def _with_nan(cache: Cache, is_kept: Array) -> Cache:
    return jnp.where(is_kept[:, None, None, :, None], cache, jnp.nan)


def _attention_error(case: cases.Attention, backend: str, offset: int = 1) -> float:
    """Returns the kernel's error with NaN after each row's text.

    The rows lie after `offset` bytes of finished rows, which hold NaN and must give zeros.
    """
    queries, keys, values, lengths, visible = case.inputs()
    expected = _attention("xla")(queries, keys, values, lengths, visible)
    is_written = jnp.arange(case.capacity)[None, :] < lengths[:, None] + case.width
    rows = -(-offset // keys[0].nbytes)
    caches = (_after(rows, _with_nan(cache, is_written), np.nan) for cache in (keys, values))
    queries, lengths, visible = (_after(rows, x, 0) for x in (queries, lengths, visible))
    found = _attention(backend)(queries, *caches, lengths, visible)
    return max(case.error(found[rows:], expected), float((found[:rows] != 0).any()))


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


def _writing_error(case: cases.Attention, backend: str, offset: int, ring: bool = False) -> float:
    """Returns 1 if a block or a path is written to other bits than in plain JAX, and else 0.

    The rows lie after `offset` bytes of finished rows, which must stay as they are.
    """
    _, keys, values, lengths, _ = case.inputs()
    shape = (2, case.batch, case.width, case.kv_heads, case.dim)
    new = jax.random.normal(jax.random.key(1), shape, case.dtype)
    live = jnp.arange(case.width)[None, :] != jnp.arange(1, case.batch + 1)[:, None]
    path = jnp.tile(jnp.arange(0, case.width, 2)[None, :], (case.batch, 1))
    lengths = lengths.at[-1].set(2 * case.capacity - 2) if ring else lengths  # across its end

    @functools.partial(jax.jit, static_argnames=("backend", "rows"))
    def write(*arrays: Array, backend: str, rows: int) -> tuple[Array, Array]:
        keys, values, lengths, *block, path = (_after(rows, x, 0) for x in arrays)
        stored = specjax_kernels.store(keys, values, lengths, *block, ring=ring, backend=backend)
        moved = specjax_kernels.compact(*stored, lengths, path, ring=ring, backend=backend)
        strays = (moved[0][:rows] != 0).any() | (moved[1][:rows] != 0).any()
        return jnp.stack([each[rows:] for each in moved]), strays

    arrays = (keys, values, lengths, *new, live, path)
    expected, _ = write(*arrays, backend="xla", rows=0)
    found, strays = write(*arrays, backend=backend, rows=-(-offset // keys[0].nbytes))
    return float(strays | (found != expected).any())


@functools.partial(jax.jit, static_argnums=(0, 2))
def _after(rows: int, x: Array, fill: float) -> Array:
    """Returns `x` after so many rows of `fill`."""
    return jnp.pad(x, [(rows, 0), *[(0, 0)] * (x.ndim - 1)], constant_values=fill)
