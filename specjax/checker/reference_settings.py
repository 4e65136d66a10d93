"""The built-in settings for one text, in the plainest NumPy. The round has its own versions."""

import numpy as np
from jaxtyping import Float

from specjax.sampling import grammar
from specjax.sampling.settings import Request
from specjax_models import Card

Row = Float[np.ndarray, " vocab"]


def penalised(logits: Row, request: Request, output: tuple[int, ...], card: Card) -> Row:
    r, logits = request, np.array(logits, np.float64)
    text = [*(r.tokens if card.decoder_start_id is None else r.tokens[-1:]), *output]
    for token, bias in zip(r.bias_ids or (), r.bias_values or (), strict=True):
        logits[token] += stored(bias)
    for token in set(text):
        factor = stored(r.repetition_penalty or 1)
        logits[token] = logits[token] * factor if logits[token] < 0 else logits[token] / factor
    for token in set(output):
        logits[token] -= stored(r.presence_penalty or 0)
        logits[token] -= stored(r.frequency_penalty or 0) * output.count(token)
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


def probabilities(logits: Row, request: Request) -> Row:
    if request.temperature == 0:
        return (np.arange(len(logits)) == logits.argmax()).astype(np.float64)
    weights = np.exp((logits - logits.max()) / stored(request.temperature))
    if request.top_k:
        weights[logits < np.sort(logits)[-min(request.top_k, len(logits))]] = 0
    if request.top_p is not None:
        order = np.argsort(weights, kind="stable")[:-1]
        weights[order[weights[order].cumsum() / weights.sum() <= 1 - stored(request.top_p)]] = 0
    weights[weights < stored(request.min_p or 0)] = 0
    return weights / weights.sum()


def has_ended(request: Request, output: tuple[int, ...], card: Card) -> bool:
    if len(output) == request.max_new_tokens or output[-1] in _end_ids(request, card):
        return True
    before, decode = request.tokens if request.continues_text else [], card.tokenizer.decode
    return any(
        s.decode() in decode([*before, *output])[len(decode(before)) :] for s in request.stops
    )


def stored(value: float) -> float:
    """A setting as the state holds it."""
    return float(np.float32(value))


def _end_ids(request: Request, card: Card) -> tuple[int, ...]:
    return (*card.eos_ids, *(request.stop_token_ids or ()))
