"""This module drafts from unigram and bigram counts (Leviathan et al., 2022, §3.6).

Such drafts cost next to nothing.
"""

import abc
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specjax.core import Context, Draft
from specjax.drafters.corpus import SEPARATOR, Corpus, joined
from specjax.drafters.stepwise import Logits, Stepwise
from specjax.sampling.history import History
from specjax.support.validation import integer
from specjax_models import Card, Model


class Table(Stepwise):
    """`Table` is the base of drafters whose logits depend on the last token at most."""

    depends_on_text_alone = True

    @abc.abstractmethod
    def after(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows vocab"]:
        """Returns the logits of the token that follows each of `tokens`."""

    def read(
        self, context: Context, state: Any, history: History, live: Bool[Array, " batch"]
    ) -> tuple[Logits, Any]:
        """Returns the logits after the last token of `history`, and the unchanged state."""
        return self.after(history.last), state

    def peek(
        self,
        context: Context,
        state: Any,
        draft: Draft,
        wanted: Int[Array, "batch n"],
        live: Bool[Array, "batch n"],
    ) -> tuple[Float[Array, "batch n vocab"], Any]:
        """Returns the logits after the `wanted` nodes of a tree, and the unchanged state."""
        return self.after(jnp.take_along_axis(draft.tokens, wanted, axis=1)), state

    def label(self, greedy: bool) -> str:
        """Returns the name of the class in lower case."""
        return type(self).__name__.lower()


class Unigram(Table):
    """`Unigram` samples each token in proportion to its count in a corpus. Make one with `fit`.

    Attributes:
        logits: The log of each token's count.
    """

    logits: Float[Array, " vocab"]

    @classmethod
    def fit(cls, corpus: Corpus, target: Model) -> Self:
        """Returns the drafter for a corpus of strings, lists of token ids or results."""
        return cls(_unigram(joined(corpus, target), target))

    def after(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows vocab"]:
        """Returns the same logits after every token."""
        return jnp.broadcast_to(self.logits.astype(float), (*tokens.shape, len(self.logits)))

    def check(self, target: Card) -> None:
        """Raises ValueError if the table is not of the size of the target's vocabulary."""
        super().check(target)
        _check_size(self.logits, target)


class Bigram(Table):
    """`Bigram` samples each token in proportion to how often it followed the last one.

    Make one with `fit`.

    Attributes:
        successors: For each token, the tokens that followed it most often.
        logits: The log of how often each of those followed it, padded with -inf.
        unigram: The logits after a token that nothing was seen to follow.
    """

    successors: Int[Array, "vocab keep"]
    logits: Float[Array, "vocab keep"]
    unigram: Float[Array, " vocab"]

    @classmethod
    def fit(cls, corpus: Corpus, target: Model, *, keep: int = 32) -> Self:
        """Returns the drafter for a corpus of strings, lists of token ids or results.

        A whole table would not fit in memory, so each token keeps only its `keep` most frequent
        successors.
        """
        ids = joined(corpus, target)
        unigram, size = _unigram(ids, target), target.card.vocab_size
        keep = min(integer("keep", keep, minimum=1), size)
        pairs = (ids[:-1].astype(np.int64) * size + ids[1:])[np.minimum(ids[:-1], ids[1:]) >= 0]
        pairs, counts = np.unique(pairs, return_counts=True)
        order = np.lexsort((-counts, pairs // size))
        (first, second), counts = np.divmod(pairs[order], size), counts[order]
        rank = np.arange(len(first)) - np.searchsorted(first, first)
        kept = rank < keep
        successors = np.zeros((size, keep), np.int32)
        logits = np.full((size, keep), -np.inf, np.float32)
        successors[first[kept], rank[kept]] = second[kept]
        logits[first[kept], rank[kept]] = np.log(counts[kept])
        return cls(jnp.asarray(successors), jnp.asarray(logits), unigram)

    def after(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows vocab"]:
        """Returns the log counts of each token's successors, spread over the vocabulary."""
        ids, values = (jnp.asarray(x)[tokens.ravel()] for x in (self.successors, self.logits))
        none = jnp.full((len(ids), len(self.unigram)), -jnp.inf, float)
        logits = none.at[jnp.arange(len(ids))[:, None], ids].max(values)
        logits = jnp.where(values[:, :1] > -jnp.inf, logits, self.unigram[None, :])
        return logits.reshape(*tokens.shape, -1)

    def check(self, target: Card) -> None:
        """Raises ValueError if the table is not of the size of the target's vocabulary."""
        super().check(target)
        _check_size(self.unigram, target)


def _unigram(ids: Int[np.ndarray, " tokens"], target: Model) -> Float[Array, " vocab"]:
    """Returns the log of each token's count in `ids`."""
    if target is None:
        raise TypeError("target must be a model, not None")
    if not len(ids):
        raise ValueError("the corpus has no tokens to count")
    counts = np.bincount(ids[ids != SEPARATOR], minlength=target.card.vocab_size)
    return jnp.log(jnp.asarray(counts, jnp.float32))


def _check_size(logits: Float[Array, " vocab"], target: Card) -> None:
    if np.shape(logits) != (target.vocab_size,):
        raise ValueError(
            f"the table has logits of shape {np.shape(logits)}, and {target.name!r} has "
            f"{target.vocab_size} tokens"
        )
