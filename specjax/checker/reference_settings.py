"""This module implements the sampling settings for one text, in plain NumPy.

The round has its own batched versions, which the checker compares with these.
"""

import numpy as np
from jaxtyping import Float

from specjax.sampling import grammar
from specjax.sampling.settings import Request
from specjax_models import Card

Logits = Float[np.ndarray, " vocab"]


def penalised(logits: Logits, request: Request, output: tuple[int, ...], card: Card) -> Logits:
    """Returns the logits after the request's bias, penalties, bans and grammar."""
    r, logits = request, np.array(logits, np.float64)
    text = [*(r.tokens[-1:] if card.is_encoder_decoder else r.tokens), *output]
    for token, bias in zip(r.bias_ids or (), r.bias_values or (), strict=True):
        logits[token] += _as_float32(bias)
    for token in set(text):
        factor = _as_float32(r.repetition_penalty or 1)
        logits[token] = logits[token] * factor if logits[token] < 0 else logits[token] / factor
    for token in set(output):
        logits[token] -= _as_float32(r.presence_penalty or 0)
        logits[token] -= _as_float32(r.frequency_penalty or 0) * output.count(token)
    if n := r.no_repeat_ngram_size:
        for first in range(len(text) - n + 1):
            if text[first : first + n - 1] == text[len(text) - n + 1 :]:
                logits[text[first + n - 1]] = -np.inf
    if len(output) < (r.min_new_tokens or 0):
        logits[[token for token in _end_ids(r, card) if 0 <= token < len(logits)]] = -np.inf
    allowed = r.grammar and grammar.Grammar(card, r.grammar.decode(), not r.continues_text)
    if allowed and (mask := allowed.after(0, list(output))):
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
        logits[bits == 0] = -np.inf
    return logits


def probabilities(logits: Logits, request: Request) -> Logits:
    """Returns the token probabilities after the request's temperature, top-k, top-p and min-p."""
    if request.temperature == 0:
        return (np.arange(len(logits)) == logits.argmax()).astype(np.float64)
    weights = np.exp((logits - logits.max()) / _as_float32(request.temperature))
    if request.top_k:
        weights[logits < np.sort(logits)[-min(request.top_k, len(logits))]] = 0
    if request.top_p is not None:
        order = np.argsort(weights, kind="stable")[:-1]
        weights[
            order[weights[order].cumsum() / weights.sum() <= 1 - _as_float32(request.top_p)]
        ] = 0
    weights[weights < _as_float32(request.min_p or 0)] = 0
    return weights / weights.sum()


def has_ended(request: Request, output: tuple[int, ...], card: Card) -> bool:
    """Returns whether the output has used its budget or reached an EOS, stop token or string."""
    if len(output) == request.max_new_tokens or output[-1] in _end_ids(request, card):
        return True
    before, decode = request.tokens if request.continues_text else [], card.tokenizer.decode
    return any(
        s.decode() in decode([*before, *output])[len(decode(before)) :] for s in request.stops
    )


def _as_float32(value: float) -> float:
    """Returns the value rounded to float32, which is how the state stores a setting."""
    return float(np.float32(value))


def _end_ids(request: Request, card: Card) -> tuple[int, ...]:
    """Returns the ids that end a text: the model's EOS ids and the request's stop tokens."""
    return (*card.eos_ids, *(request.stop_token_ids or ()))
