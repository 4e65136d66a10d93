"""A smaller language model as the drafter (Leviathan et al., 2022; Chen et al., 2023)."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.drafters.base import Context, Draft, Drafter
from specjax.processing import Policy
from specjax.randomness import Stream
from specjax_models import Block, Cache, Card, Model, prefill

# After a fully accepted draft the cache lacks two tokens: the last draft and the bonus token.
_WIDTH = 2

_Carry = tuple[Draft, Cache, Policy]


class ModelDrafter(Drafter):
    """Samples from `model` under the draft's policy. Its state is the model's cache."""

    model: Model

    def check(self, target: Card) -> None:
        check_token_mapping(target, self.model.card)

    def init(self, context: Context) -> Cache:
        has_room = context.length <= self.model.card.context_length
        return prefill(self.model, context.tokens, jnp.where(has_room, context.length - 1, 0))

    def propose(self, state: Cache, context: Context, stream: Stream) -> tuple[Draft, Cache]:
        model, rows = self.model, jnp.arange(len(context.length))
        limit = jnp.minimum(context.limit, model.card.context_length - context.length + 1)

        def advance(carry: _Carry) -> _Carry:
            draft, cache, policy = carry
            text, end = policy.history.tokens, policy.history.length
            fed = jnp.where(draft.count < limit, jnp.minimum(end - cache.length, _WIDTH), 0)
            block = Block.window(text, cache.length, cache.length + fed, _WIDTH)
            features, cache = model.extend(cache, block)
            cache = model.commit(cache, cache.length + fed)

            ready = (fed > 0) & (cache.length == end)  # a row that sat out rounds catches up first
            logits = model.logits(features[rows, fed - 1], ready)
            q = policy(_resize(logits, context.vocab_size))
            token = stream.categorical(q, draft.count)
            slot = jnp.where(ready, draft.count, context.k)
            draft = Draft(
                draft.tokens.at[rows, slot].set(token, mode="drop"),
                draft.count + ready,
                jnp.asarray(draft.logits).at[rows, slot].set(q, mode="drop"),
            )
            return draft, cache, policy.advance(token, ready)

        shape = (len(rows), context.k)
        q = jnp.zeros((*shape, context.vocab_size))
        empty = Draft(jnp.zeros(shape, jnp.int32), jnp.zeros_like(limit), q)
        first = (empty, state, context.policy)
        draft, cache, _ = lax.while_loop(lambda c: jnp.any(c[0].count < limit), advance, first)
        return draft, cache

    def observe(self, state: Cache, context: Context) -> Cache:
        # Whatever lies before the new frontier was accepted, and the rest is rolled back.
        return self.model.commit(state, jnp.minimum(state.length, context.length - 1))


def check_token_mapping(target: Card, draft: Card) -> None:
    """p/q means something only if an id is the same token to both models."""
    if target.decoder_start_id != draft.decoder_start_id:
        raise ValueError(
            f"the draft {draft.name!r} and the target {target.name!r} must both be decoders, or "
            "both encoder-decoders with one start token"
        )
    ours, theirs = target.tokenizer.pieces, draft.tokenizer.pieces
    if ours != theirs:
        token = min(i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i))
        raise ValueError(
            f"the draft {draft.name!r} has a different token mapping from the target "
            f"{target.name!r}: id {token} is {theirs.get(token)!r} to its tokenizer and "
            f"{ours.get(token)!r} to the target's"
        )


def _resize(logits: Float[Array, "batch _"], vocab_size: int) -> Float[Array, "batch vocab"]:
    """Embeddings may be padded differently. The draft keeps to the ids that both models have."""
    missing = max(0, vocab_size - logits.shape[1])
    return jnp.pad(logits[:, :vocab_size], ((0, 0), (0, missing)), constant_values=-jnp.inf)
