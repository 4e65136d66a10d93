"""This module tests a model on its own: a text must give the same logits however it is fed in."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.batch.prefill import MIN_CAPACITY
from specjax.checker.invariants import is_narrow
from specjax.checker.report import CheckName, Finding, Report
from specjax_models import Block, Cache, Model, catch_up, first_cache, rewind
from specjax_models.contract.cache import can_rewind, grow_like

_ROWS, _WIDTH, _SHORTEST, _LONGEST = 3, 5, 9, 24
_BRANCHES = ([0, 1, 3], [0, 2, 4])  # the nodes on each branch of the tree that is tested

_Tokens = Int[np.ndarray, "rows _"]
_Logits = Float[np.ndarray, "rows _ vocab"]
_Compared = Float[np.ndarray, "*rows vocab"]
_Pair = tuple[_Compared, _Compared]  # the logits that were found, and those that were expected


def check_model(model: Model, seed: int) -> Report:
    """Returns a report on whether blocks, trees, padding and rollback match single-token steps.

    Raises:
        TypeError: If `model` is no `Model`.
        ValueError: If its context is too short for the checks.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model, such as from_function gives, not {model!r:.60}")
    if model.card.context_length < _SHORTEST:
        raise ValueError(f"the check of a model needs a context of {_SHORTEST} tokens")
    checks = [each for each in _CHECKS if each.name != "forward" or hasattr(model, "forward")]
    with jax.default_matmul_precision("highest"), model.backend.placement.entered():
        tolerance = 0.05 if is_narrow(model) else 1e-3
        texts = _Texts(model, np.random.default_rng(seed))
        findings = tuple(each.run(texts, tolerance) for each in checks)
    return Report("a model alone", findings)


class _Texts:
    """A `_Texts` holds random texts, and the logits from reading them one token at a time.

    Attributes:
        text: The texts, one in each row.
        other: Texts that differ from those at every position.
        empty: The cache before the decoder has read any token.
        start: The position at which most checks begin.
        cache: The cache that holds each text up to `start`.
        rest: The tokens from `start` on.
        late: The logits after each token of `rest`.
        whole: The logits after each token that the decoder read.
    """

    def __init__(self, model: Model, rng: np.random.Generator) -> None:
        length, size = min(_LONGEST, model.card.context_length), model.card.vocab_size
        self.model, self.start = model, length - _WIDTH - 1
        self.text = rng.integers(size, size=(_ROWS, length), dtype=np.int32)
        self.other = (self.text + rng.integers(1, max(2, size), self.text.shape, np.int32)) % size
        self.empty = _first_cache(model, self.text, np.ones(_ROWS, np.int32))
        self.source = int(self.empty.length[0])  # 1 if an encoder read the first token, else 0
        early, self.cache = self.steps(self.empty, self.text[:, self.source : self.start])
        self.rest = self.text[:, self.start :]
        self.late = self.steps(self.cache, self.rest)[0]
        self.whole = np.concatenate([early, self.late], axis=1)

    def chain(
        self, cache: Cache, tokens: _Tokens, count: Any = None, kept: int | None = None
    ) -> tuple[_Logits, Cache]:
        """Returns logits and cache after reading the first `count` tokens as one block.

        With `kept`, only so many of them are committed.
        """
        count = np.full(_ROWS, tokens.shape[1] if count is None else count, np.int32)
        committed = count if kept is None else np.full_like(count, kept)
        logits, cache = _chain(self.model, cache, tokens, count, committed)
        return np.asarray(logits), cache

    def steps(self, cache: Cache, tokens: _Tokens, count: Any = None) -> tuple[_Logits, Cache]:
        """Returns logits and cache after reading the first `count` tokens one at a time."""
        found = []
        for i in range(tokens.shape[1]):
            logits, cache = self.chain(cache, tokens[:, [i]], None if count is None else i < count)
            found.append(logits)
        return np.concatenate(found, axis=1), cache

    @functools.cached_property
    def tree(self) -> tuple[_Logits, Cache]:
        """Returns the logits and the uncommitted cache after reading `rest` as a tree."""
        visible = np.zeros((_ROWS, _WIDTH, _WIDTH), bool)
        for branch in _BRANCHES:
            for depth, node in enumerate(branch):
                visible[:, node, branch[: depth + 1]] = True
        parts = self.rest[:, :_WIDTH], visible.sum(axis=2, dtype=np.int32) - 1, visible
        logits, cache = _score(self.model, self.cache, Block(*map(jax.device_put, parts)))
        return np.asarray(logits), cache


def _causal(t: _Texts) -> _Pair:
    """Returns the logits of a block's first two tokens, with two different continuations."""
    changed = np.concatenate([t.rest[:, :2], t.other[:, t.start + 2 : -1]], axis=1)
    return t.chain(t.cache, changed)[0][:, :2], t.chain(t.cache, t.rest[:, :-1])[0][:, :2]


def _block(t: _Texts) -> _Pair:
    """Returns the logits of one block and of a step after it, and those of single steps."""
    logits, cache = t.chain(t.cache, t.rest[:, :-1])
    return np.concatenate([logits, t.steps(cache, t.rest[:, -1:])[0]], axis=1), t.late


def _rollback(t: _Texts) -> _Pair:
    """Returns the logits after other tokens were read and rolled back, and the usual ones.

    A cache that cannot rewind must forget tokens that were never committed, and must read the text
    again from wherever `rewind` leaves it.
    """
    _, cache = t.chain(t.cache, t.other[:, t.start : -1])
    if can_rewind(cache):
        return t.steps(_commit(t.model, cache, t.cache.length, None), t.rest)[0], t.late
    _, rejected = t.chain(t.cache, t.other[:, t.start : -1], kept=0)
    both = rejected, _read_again(t.model, cache, t.text, t.cache.length)
    return np.stack([t.steps(each, t.rest)[0] for each in both]), np.stack([t.late] * 2)


def _tree(t: _Texts) -> _Pair:
    """Returns the logits along each branch of a tree, and those of the branches read alone."""
    expected = [t.steps(t.cache, t.rest[:, branch])[0] for branch in _BRANCHES]
    return t.tree[0][:, np.concatenate(_BRANCHES)], np.concatenate(expected, axis=1)


def _path(t: _Texts) -> _Pair:
    """Returns the next logits after a tree's branch was committed, and after single steps."""
    path = np.array([branch := _BRANCHES[-1]] * _ROWS, np.int32)
    kept = _commit(t.model, t.tree[1], np.asarray(t.cache.length) + len(branch), path)
    return t.steps(kept, t.rest[:, -1:])[0], t.steps(t.cache, t.rest[:, [*branch, -1]])[0][:, -1:]


def _padding(t: _Texts) -> _Pair:
    """Returns the logits of a padded block whose rows differ in length, and the usual ones."""
    ends, count = np.array([t.start, t.source + 1, t.start - 1]), np.array([2, _WIDTH, 0])
    _, cache = t.steps(t.empty, t.text[:, t.source : t.start], ends - t.source)
    rows, at = np.arange(_ROWS)[:, None], ends[:, None] + np.arange(_WIDTH)[None, :]
    live, after = at < (ends + count)[:, None], (ends + count)[:, None]
    logits, cache = t.chain(cache, np.where(live, t.text[rows, at], t.other[rows, at]), count)
    found = np.concatenate([logits[live], t.steps(cache, t.text[rows, after])[0][:, 0]])
    expected = [t.whole[rows, at - t.source][live], t.whole[rows, after - t.source][:, 0]]
    return found, np.concatenate(expected)


def _growth(t: _Texts) -> _Pair:
    """Returns the logits from a cache that has grown to a larger capacity, and the usual ones."""
    capacity = min(MIN_CAPACITY, t.model.card.context_length + _WIDTH)
    larger = jax.eval_shape(functools.partial(t.model.empty_cache, _ROWS, capacity))
    return t.steps(grow_like(t.cache, larger), t.rest)[0], t.late


def _forward(t: _Texts) -> _Pair:
    """Returns the logits of single steps, and those of one uncached pass of `model.forward`."""
    return t.whole, np.asarray(jax.jit(lambda model, text: model.forward(text))(t.model, t.text))


@dataclasses.dataclass(frozen=True)
class _Check:
    """A `_Check` is one comparison of logits, with the words that a report uses for it.

    Attributes:
        name: The name of the check.
        compare: Returns the two arrays of logits that must agree.
        claim: What the report says if they do.
        cause: The likely cause and its remedy, which the report gives if they do not.
    """

    name: CheckName
    compare: Callable[[_Texts], _Pair]
    claim: str
    cause: str

    def run(self, texts: _Texts, tolerance: float) -> Finding:
        """Returns the finding of this comparison."""
        error = _logit_error(*self.compare(texts))
        figure = f"to {error:.1e} (tolerance {tolerance:g})"
        if passed := error <= tolerance:
            summary = f"{self.claim}, {figure}"
        else:
            how = "are NaN or infinite" if error == np.inf else f"agree only {figure}"
            summary = f"the logits {how}. {self.cause}"
        return Finding(
            check=self.name,
            model=texts.model.card.name,
            layout="",
            status="passed" if passed else "failed",
            summary=summary,
            figures={"error": error},
        )


_CHECKS = (
    _Check(
        "causal",
        _causal,
        "later tokens change no logit",
        "They change with later tokens: attention lacks a causal mask, or ignores slots.mask",
    ),
    _Check(
        "block",
        _block,
        "a block gives the logits of single steps",
        "A block differs from single steps: give each token its own position and slot, and carry "
        "any recurrent state from token to token",
    ),
    _Check(
        "rollback",
        _rollback,
        "rejected tokens leave no trace",
        "Rejected tokens leave a trace: overwrite their slots, read none past the length, and keep "
        "nothing of a recurrent model outside its state",
    ),
    _Check(
        "tree",
        _tree,
        "each branch of a tree gives the logits of a chain",
        "A tree differs from its branches: take positions and the mask from the block, and not "
        "from the order of its slots",
    ),
    _Check(
        "path",
        _path,
        "a tree's committed path serves as a chain does",
        "A tree's committed path differs from a chain: commit must move its slots, and what a "
        "slot holds must not depend on where it was written",
    ),
    _Check(
        "padding",
        _padding,
        "rows may differ in length, and padding leaves no trace",
        "Ragged rows differ from even ones: each row has its own length, sees no other row, and "
        "stores no padding",
    ),
    _Check(
        "growth",
        _growth,
        "a cache that has grown serves as a larger one",
        "They change in a larger cache: nothing may depend on the capacity or the padded length. "
        "If the model has fewer positions than that, give its context_length",
    ),
    _Check(
        "forward",
        _forward,
        "decoding gives the logits of one plain pass",
        "Decoding differs from one plain pass: extend must compute what apply does",
    ),
)


def _logit_error(found: _Compared, expected: _Compared) -> float:
    """Returns the largest difference between two arrays of logits, relative to their range.

    Tokens that both rule out are ignored. Any other NaN or infinity gives an infinite error.
    """
    allowed = (found != -np.inf) | (expected != -np.inf)
    found, expected = found[allowed], expected[allowed]
    if not (found.size and np.isfinite([found, expected]).all()):
        return np.inf
    return float(np.abs(found - expected).max() / max(np.ptp(expected), 1e-30))


_first_cache = jax.jit(first_cache)


@jax.jit
def _score(model: Model, cache: Cache, block: Block) -> tuple[Float[Array, "rows _ vocab"], Cache]:
    """Returns the logits of a block, and the cache with the block's slots not yet committed."""
    features, cache = model.extend(cache, block)
    return model.logits(features, block.live), cache


@jax.jit
def _chain(
    model: Model, cache: Cache, tokens: Array, count: Array, kept: Array
) -> tuple[Array, Cache]:
    """Returns the logits of a chain of `count` tokens, and the cache with `kept` committed."""
    logits, extended = _score(model, cache, Block.chain(tokens, count))
    return logits, model.commit(extended, cache.length + kept)


@jax.jit
def _read_again(model: Model, cache: Cache, text: Array, length: Array) -> Cache:
    """Returns the cache after it has gone back to `length`, or further and then read on."""
    return catch_up(model, rewind(model, cache, length), text, length)


@jax.jit
def _commit(model: Model, cache: Cache, length: Array, path: Array | None) -> Cache:
    """Returns the cache committed up to `length`, along `path` if the block was a tree."""
    return model.commit(cache, length, path)
