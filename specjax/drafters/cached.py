"""Drafting with a model and its cache."""

import abc

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core.context import Context
from specjax.core.draft import Draft
from specjax.drafters.stepwise import Logits, Stepwise
from specjax.sampling.history import History
from specjax_models import Block, Cache, Model

# After a fully accepted chain the cache lacks two tokens: the last draft and the bonus token.
CHAIN_LAG = 2


class Cached(Stepwise):
    """`read` and `peek` for a model whose cache is their state, and lacks at most `lag` tokens."""

    @abc.abstractmethod
    def network(self, context: Context) -> Model: ...

    def lag(self, context: Context) -> int:
        """No node of a tree is kept in the cache, so the accepted ones are read again."""
        return CHAIN_LAG if self.tree is None else context.extent.depth + 1

    def read(
        self, context: Context, state: Cache, history: History, live: Bool[Array, " batch"]
    ) -> tuple[Logits, Cache]:
        logits, cache = read_rest(self.network(context), state, history, live, self.lag(context))
        return _resize(logits, context.vocab_size), cache

    def peek(
        self,
        context: Context,
        state: Cache,
        draft: Draft,
        wanted: Int[Array, "batch n"],
        live: Bool[Array, "batch n"],
    ) -> tuple[Float[Array, "batch n vocab"], Cache]:
        model, rows = self.network(context), jnp.arange(len(wanted))[:, None]
        features, cache = model.extend(state, draft.ancestors_of(wanted, live))
        return _resize(model.logits(features[rows, wanted], live), context.vocab_size), cache


def read_rest(
    model: Model, cache: Cache, history: History, live: Bool[Array, " batch"], width: int
) -> tuple[Logits, Cache]:
    """Commits the 1 to `width` tokens of the history that the cache lacks, and scores the last."""
    end = jnp.where(live, history.length, cache.length)
    last = (jnp.arange(len(end)), end - cache.length - 1)
    features, cache = model.extend(cache, Block.window(history.tokens, cache.length, end, width))
    return model.logits(features[last], live), model.commit(cache, end)


def _resize(logits: Float[Array, "*rows _"], vocab_size: int) -> Float[Array, "*rows vocab"]:
    """Embeddings may be padded differently. The draft keeps to the ids that both models have."""
    widths = [(0, 0)] * (logits.ndim - 1) + [(0, max(0, vocab_size - logits.shape[-1]))]
    return jnp.pad(logits[..., :vocab_size], widths, constant_values=-jnp.inf)
