"""What a drafter is trained on: rows of tokens, of one length."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from specjax.decoder.decoder import checked_target
from specjax.drafters.corpus import SEPARATOR, Corpus, joined
from specjax.support.validation import integer
from specjax_models import Card, Model
from specjax_models.contract.model import States

DEFAULT_LENGTH = 128
HELD_OUT = 0.05


class Texts(struct.PyTreeNode):
    """Right-padded rows. The tokens from `start` up to `length` are the ones to be predicted.

    Attributes:
        states: The target's hidden states, once `annotate` has added them.
        stamp: The version of the target that gave those.
    """

    tokens: Int[Array, "rows width"]
    start: Int[Array, " rows"]
    length: Int[Array, " rows"]
    states: States | None = None
    stamp: Int[Array, " rows"] | None = None

    @classmethod
    def of(cls, given: Any) -> Self:
        """From `Texts`, `Rollouts`, or an array of token ids without padding."""
        if isinstance(given, cls):
            return given
        tokens: Any = getattr(given, "tokens", given)
        is_traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tokens))
        tokens = jnp.asarray(tokens) if is_traced else np.asarray(tokens)
        if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or tokens.shape[1] < 2:
            raise ValueError(
                "texts must be Texts, Rollouts or token ids of shape [rows, 2 or more], not "
                f"{tokens.dtype}{list(tokens.shape)}"
            )
        ones: Any = np.ones(len(tokens), np.int32)
        start = getattr(given, "prompt_length", ones)
        return cls(tokens, start, getattr(given, "length", ones * tokens.shape[1]))

    @classmethod
    def padded(cls, rows: Iterable[tuple[Sequence[int], Sequence[int]]], width: int) -> Self:
        """From pairs of a prompt and its continuation."""
        texts = [(len(prompt), [*prompt, *rest]) for prompt, rest in rows]
        columns: list[Any] = [
            [text + [0] * (width - len(text)) for _, text in texts],
            [start for start, _ in texts],
            [len(text) for _, text in texts],
        ]
        return cls(*(np.array(column, np.int32) for column in columns))  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Any) -> Self:
        return jax.tree.map(lambda leaf: leaf[rows], self)

    def predicts(self, positions: Int[Array, " n"]) -> Bool[Array, "rows n"]:
        """Whether the token after each position is to be predicted."""
        following = jnp.asarray(positions)[None, :] + 1
        return (following >= self.start[:, None]) & (following < self.length[:, None])

    def split(self) -> tuple[Self, Self]:
        """The rows to train on, and the last 5%, which are held out. No prompt is in both."""
        cut = len(self) - max(1, round(HELD_OUT * len(self)))

        def prompt(row: int) -> list[int]:
            return self.tokens[row, : self.start[row]].tolist()

        while cut > 0 and len(prompt(cut)) > 1 and prompt(cut - 1) == prompt(cut):
            cut -= 1
        if cut < 1:
            raise ValueError(
                f"there is too little text: it fills {len(self)} rows of {self.tokens.shape[1]} "
                "tokens, and a row or a prompt must be held out"
            )
        return self[:cut], self[cut:]

    def commonest(self, count: int) -> Int[np.ndarray, " kept"]:
        """Up to so many of the ids that are predicted most often, outside the held-out rows."""
        own = jax.device_get(self.split()[0])
        position = np.arange(own.tokens.shape[1])[None, :]
        kept = (position >= own.start[:, None]) & (position < own.length[:, None])
        ids, times = np.unique(own.tokens[kept], return_counts=True)
        return np.sort(ids[np.argsort(-times, kind="stable")[: integer("count", count, minimum=1)]])


def read(corpus: Corpus, model: Model, *, length: int = DEFAULT_LENGTH) -> Texts:
    """A corpus in the model's tokens, cut into rows.

    Where the model has them, its EOS ends each text and its BOS begins each row.
    """
    card = checked_target(model).card
    length, ids = checked_length(length, card), joined(corpus, model)
    ends = [token for token in card.eos_ids if 0 <= token < card.vocab_size]
    ids = np.where(ids == SEPARATOR, ends[0], ids) if ends else ids[ids != SEPARATOR]
    opening, at = card.tokenizer.opening[: length - 1], 0
    rows: list[np.ndarray] = []
    while True:  # a rendered chat has its own BOS, and gets no second one
        added = [] if ids[at : at + len(opening)].tolist() == opening else opening
        if (end := at + length - len(added)) > len(ids):
            return Texts.of(np.array(rows, np.int32).reshape(-1, length))
        rows.append(np.concatenate([np.array(added, np.int32), ids[at:end]]))
        at = end


def checked_length(length: int, card: Card) -> int:
    name = f"the length of a row for {card.name!r}"
    return integer(name, length, minimum=2, maximum=card.context_length)
