"""Drafters, rules and processors that several tests use, written as a user would."""

import jax
import jax.numpy as jnp

import specjax as sj


class Penalty(sj.LogitsProcessor):
    """Lowers each token by `strength` for every time that it was generated."""

    strength: float = 0.6

    def init(self, context):
        return jnp.zeros((len(context.length), context.vocab_size), jnp.int32)

    def process(self, state, logits):
        return logits - self.strength * state

    def advance(self, state, token):
        return state + jax.nn.one_hot(token, state.shape[1], dtype=jnp.int32)


class Affine(sj.LogitsProcessor):
    scale: float = 1.0
    bias: tuple = ()

    def process(self, state, logits):
        bias = jnp.zeros(logits.shape[1]).at[: len(self.bias)].set(jnp.array(self.bias))
        return self.scale * logits + bias[None, :]


class Repeat(sj.Drafter):
    """Guesses that the last token goes on."""

    def propose(self, state, context, stream):
        last = jnp.take_along_axis(context.tokens, context.length[:, None] - 1, axis=1)
        return sj.Draft(jnp.tile(last, (1, context.k)), context.limit), state


class Siblings(sj.Drafter):
    """A tree: tokens 0 and 1 after the frontier, and the same two after token 1."""

    def propose(self, state, context, stream):
        tokens, parents = (
            jnp.tile(jnp.array([row]), (len(context.length), 1))
            for row in ([0, 1, 0, 1], [-1, -1, 1, 1])
        )
        return sj.Draft(tokens, context.limit, parents=parents), state


class SampledWalk(sj.AcceptanceRule):
    """Draws from p at each node, and walks on if a child holds that token."""

    exact = trees = True

    def decide(self, scores, draft, acceptance, terminal):
        p = scores.p
        rows, k = jnp.arange(len(p)), draft.tokens.shape[1]
        drafted = jnp.arange(k)[None, :] < draft.count[:, None]
        path, going = [jnp.zeros(len(p), "int32")], jnp.ones(len(p), bool)
        accepted = token = path[0]
        for depth in range(3):
            token = jnp.where(going, acceptance.categorical(p[rows, path[-1]], depth), token)
            match = drafted & (draft.parent_nodes == path[-1][:, None])
            match &= going[:, None] & (draft.tokens == token[:, None])
            going = match.any(axis=1)
            path.append(jnp.where(going, match.argmax(axis=1) + 1, path[-1]))
            accepted += going
        path = jnp.stack(path + path[-1:] * (k - 3), axis=1)
        draws = jnp.tile(jnp.arange(1, k + 2)[None, :], (len(p), 1))
        return sj.Decision(accepted, token, draws, path=path)
