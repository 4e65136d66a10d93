"""What the target alone would give. It shares no code with the round.

Each text is scored afresh, and the processors are replayed along it one row at a time.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.batch.prefill import capacity_for, lay_out
from specjax.checker import reference_settings
from specjax.checker.report import Counterexample, settings_of
from specjax.checker.toy import Toy
from specjax.core.context import Context
from specjax.core.processor import LogitsProcessor
from specjax.decoder.decoder import Decoder
from specjax.sampling.history import History
from specjax.sampling.policy import Policy
from specjax.sampling.settings import Request, shapes_for
from specjax_models import Block, Cache, Model, prefill

Tokens = tuple[int, ...]
Law = Mapping[Tokens, float]

_BATCH = 8
_UNUSED: Any = None  # for the fields of a context that serve drafters alone


@dataclasses.dataclass(frozen=True)
class Event:
    """That the output of `request` begins with `tokens`. Such events fix the law of whole texts."""

    request: Request
    tokens: Tokens
    expected: float
    observed: float

    @property
    def error(self) -> float:
        return abs(self.observed - self.expected)


def distance(events: Sequence[Event]) -> float:
    """The total variation between two laws of whole texts, from all the events of one request."""
    parents = {event.tokens[:-1] for event in events}
    return sum(event.error for event in events if event.tokens not in parents) / 2


def smallest(wrong: Sequence[Event]) -> Counterexample | None:
    """A shortest event: of the first request that has any, the one that is furthest off."""
    if not wrong:
        return None
    first = min(wrong, key=lambda event: len(event.tokens))
    rivals = (e for e in wrong if e.request is first.request and len(e.tokens) == len(first.tokens))
    event = max(rivals, key=lambda event: event.error)
    return Counterexample(
        tokens=event.tokens,
        expected=event.expected,
        observed=event.observed,
        prompt=tuple(event.request.tokens),
        temperature=event.request.temperature,
        k=event.request.k,
        max_new_tokens=event.request.max_new_tokens,
        settings=settings_of(event.request),
    )


class Reference:
    """The target's law for one request. Blocks are padded to `width`, so that they compile once."""

    def __init__(self, decoder: Decoder, request: Request, width: int) -> None:
        self._target, self._processors = decoder.target, decoder.processors
        self._request, self._width = request, width
        capacity = capacity_for(decoder, len(request.tokens) + width)
        rows = lay_out(decoder, [request], capacity, shapes_for([request]))
        limit: Any = np.minimum(rows.settings.k, rows.settings.max_new_tokens)
        text, card = (rows.tokens, rows.length, rows.length), self._target.card
        policy = Policy((), (), rows.settings, History(*text), card)
        self._prompt = Context(
            *text, rows.settings, limit, decoder.extent, card.vocab_size, policy, *[_UNUSED] * 5
        )
        if not isinstance(self._target, Toy):
            self._cache = _prefill(self._target, rows.tokens, rows.length - 1)

    def events(self, law: Law, floor: float = 0.0) -> list[Event]:
        """Every beginning that was observed, and those one token longer that are above `floor`."""
        observed: dict[Tokens, float] = collections.defaultdict(float)
        for tokens, mass in law.items():
            for end in range(1, len(tokens) + 1):
                observed[tokens[:end]] += mass
        following = collections.defaultdict(set)
        for tokens in observed:
            following[tokens[:-1]].add(tokens[-1])

        expected: dict[Tokens, float] = {}
        level: dict[Tokens, float] = {(): 1.0}
        while level:
            children = {}
            for parent, logits in zip(level, self.logits(list(level)), strict=True):
                masses = level[parent] * self._probabilities(parent, logits)
                likely = np.flatnonzero(masses > floor).tolist()
                for token in following[parent].union(likely):
                    if 0 <= token < len(masses):
                        children[(*parent, token)] = float(masses[token])
            expected |= children
            level = {t: p for t, p in children.items() if p and t in observed and self._goes_on(t)}
        return [
            Event(self._request, tokens, expected.get(tokens, 0.0), observed.get(tokens, 0.0))
            for tokens in sorted(expected.keys() | observed.keys())
        ]

    def logits(self, outputs: Sequence[Tokens]) -> Iterable[Float[np.ndarray, " vocab"]]:
        """The next token's logits after each output, with all that comes before the temperature."""
        card = self._target.card
        for first in range(0, len(outputs), _BATCH):
            some = outputs[first : first + _BATCH]
            padded = np.full((_BATCH, self._width), -1, np.int32)
            for row, tokens in zip(padded, some, strict=False):
                row[: len(tokens)] = tokens
            if isinstance(self._target, Toy):
                texts = ([*self._request.tokens, *row[row >= 0]] for row in padded)
                logits: Any = np.array([self._target.after(text) for text in texts])
            else:
                logits = _score(self._target, self._cache, self._request.tokens[-1], padded)
            pairs = zip(np.asarray(logits), [*some, *[()] * _BATCH], strict=False)
            logits = np.array(
                [reference_settings.penalised(row, self._request, o, card) for row, o in pairs]
            )
            if self._processors:
                logits = _replay(self._processors, self._prompt, padded, logits)
            yield from np.asarray(logits, np.float64)[: len(some)]

    def _goes_on(self, tokens: Tokens) -> bool:
        return not reference_settings.has_ended(self._request, tokens, self._target.card)

    def _probabilities(
        self, output: Tokens, logits: Float[np.ndarray, " vocab"]
    ) -> Float[np.ndarray, " vocab"]:
        if not np.isfinite(logits.max()):
            raise ValueError(
                f"after the output {list(output)}, the processed logits of the "
                f"{self._target.card.name} hold NaN or rule out all {len(logits)} tokens"
            )
        return reference_settings.probabilities(logits, self._request)


_prefill = jax.jit(prefill)


@jax.jit
def _score(
    model: Model, prompt: Cache, frontier: int, outputs: Int[Array, "batch width"]
) -> Float[Array, "batch vocab"]:
    count = (outputs >= 0).sum(axis=1, dtype=jnp.int32)
    tokens = jnp.pad(outputs[:, :-1], ((0, 0), (1, 0)), constant_values=frontier)
    cache = jax.tree.map(lambda leaf: jnp.repeat(leaf, len(outputs), axis=0), prompt)
    features, _ = model.extend(cache, Block.chain(tokens, count + 1))
    return model.logits(features[jnp.arange(len(outputs)), count], count >= 0)


@jax.jit
def _replay(
    processors: Sequence[LogitsProcessor],
    prompt: Context,
    outputs: Int[Array, "batch width"],
    logits: Float[Array, "batch vocab"],
) -> Float[Array, "batch vocab"]:
    def one_row(row: tuple[Array, Array]) -> Float[Array, " vocab"]:
        tokens, scores = row[0], row[1][None]
        for processor in processors:
            first = jax.tree.map(jnp.asarray, processor.init(prompt))

            def advance(i: Array, state: Any, processor: LogitsProcessor = processor) -> Any:
                after = processor.advance(state, tokens[i][None])
                return jax.tree.map(lambda new, old: new.astype(old.dtype), after, state)

            state = jax.lax.fori_loop(0, (tokens >= 0).sum(), advance, first)
            scores = processor.process(state, scores).astype(logits.dtype)
        return scores[0]

    return jax.lax.map(one_row, (outputs, logits))
