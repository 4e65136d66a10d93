"""This module turns a corpus into token ids, for the tables, the suffix drafter and training."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from jaxtyping import Int

from specjax.support.validation import is_integer, is_list, plain
from specjax_models import Model
from specjax_models.devices.forking import require_unforked


@runtime_checkable
class _Batch(Protocol):
    """A `_Batch` holds the new tokens of several rows, as `Rollouts` and `State` do."""

    def output(self) -> list[list[int]]:
        """Returns each row's new tokens."""


#: One text or several. A text is a string, a list of token ids, or a result, whose new tokens are
#: taken. Rollouts and states give one text for each row.
Corpus: TypeAlias = str | Sequence[int] | _Batch | Iterable[Any]

SEPARATOR = -1

# The characters that are encoded at once. A tokenizer takes some 60 bytes of memory for each.
_PIECE = 2**20


def joined(corpus: Corpus, target: Model | None) -> Int[np.ndarray, " tokens"]:
    """Returns the token ids of all the texts in one array, with `SEPARATOR` after each text.

    Args:
        corpus: One text or several. Empty ones are left out.
        target: Its tokenizer encodes strings, and its vocabulary bounds the ids. It may be None if
            there are no strings.
    """
    require_unforked()
    if not isinstance(target, Model | None):
        raise TypeError(
            f"target must be a model from specjax.load or from_function, not {target!r:.60}"
        )
    corpus = plain(corpus)
    is_one = isinstance(corpus, str | bytes | Mapping) or not isinstance(corpus, Iterable)
    texts = [corpus] if is_one else list(map(plain, corpus))
    if texts and is_integer(texts[0]):
        texts = [texts]
    texts = [t for each in texts for t in (each.output() if isinstance(each, _Batch) else [each])]
    ids: list[int] = []
    for number, text in enumerate(texts, start=1):
        if tokens := _ids(text, f"text {number} of the corpus", target):
            ids += [*tokens, SEPARATOR]
    return np.array(ids, np.int32)


def _ids(text: Any, name: str, target: Model | None) -> Sequence[int]:
    """Returns one text's token ids, or raises a ValueError that calls the text `name`."""
    if isinstance(text, str):
        if target is None:
            raise ValueError(f"{name} is a string: give the target, whose tokenizer encodes it")
        encode = target.card.tokenizer.encode
        return [token for piece in _pieces(text) for token in encode(piece, special=False)]
    tokens = getattr(text, "tokens", text)
    if not is_list(tokens) or not all(map(is_integer, tokens)):
        raise ValueError(f"{name} must be a string, token ids or a result, not {text!r:.60}")
    size = 2**31 if target is None else target.card.vocab_size
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        raise ValueError(f"{name} has an id that is not from 0 to {size - 1}")
    return tokens


def _pieces(text: str) -> Iterator[str]:
    """Yields a long text in pieces of about `_PIECE` characters, which end at line breaks."""
    start = 0
    while (end := text.find("\n", start + _PIECE) + 1) > 0:
        yield text[start:end]
        start = end
    yield text[start:]
