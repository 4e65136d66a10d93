"""This module implements lookahead decoding (Fu et al., 2024).

It runs Jacobi iteration inside the target's verification pass, and needs no draft model.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.core import Context, Draft, Extent, Feedback, Stream
from specjax.drafters.base import Drafter
from specjax.support.validation import MAX_K, integer
from specjax_models import Card

_POOL = 256  # how many of the most recent n-grams are kept
_NONE = -1


class Guesses(struct.PyTreeNode):
    """`Guesses` is the state of `Lookahead`.

    Attributes:
        cells: At [r, j], a guess at the token r + j places after the frontier.
        pool: The n-grams that the columns of `cells` have given, newest first.
        frontier_at: The index in the draft just before the probes, so that cell c of the flattened
            `cells` is at `frontier_at + c`. It is -2 if this round has no probes.
    """

    cells: Int[Array, "batch ngram-1 window"]
    pool: Int[Array, "batch pool ngram"]
    frontier_at: Int[Array, " batch"]


class Lookahead(Drafter):
    """`Lookahead` drafts n-grams that it collects by Jacobi iteration on the target.

    It keeps `ngram - 1` rows of `window` guesses at future tokens. Each round sends them along as
    probes, which the target scores but never accepts. The target's best tokens after the last row
    form a new row, and each column then gives an n-gram. The draft is a tree of the newest n-grams
    that begin with the frontier, the last token of the text.

    Attributes:
        window: How many future positions are guessed side by side.
        ngram: The length of an n-gram, with the frontier included.
        guesses: The most n-grams in one draft.
    """

    window: int = struct.field(pytree_node=False, default=4)
    ngram: int = struct.field(pytree_node=False, default=4)
    guesses: int = struct.field(pytree_node=False, default=4)

    def init(self, context: Context) -> Guesses:
        """Returns first guesses, copied from the end of the prompt, and an empty pool."""
        batch, shape = len(context.length), (self.ngram - 1, self.window)
        source = np.indices(shape).sum(axis=0).reshape(1, -1) - sum(shape)
        cells = jnp.take_along_axis(context.tokens, source % context.length[:, None], axis=1)
        pool = jnp.full((batch, _POOL, self.ngram), _NONE, jnp.int32)
        return Guesses(cells.reshape(batch, *shape), pool, jnp.full(batch, -2, jnp.int32))

    def propose(self, state: Guesses, context: Context, stream: Stream) -> tuple[Draft, Guesses]:
        """Returns a tree of the n-grams that begin with the frontier, followed by the probes."""
        # In the tree of probes, a cell's parent is the one above it, or in the top row the one to
        # its left. Cell 0 is the frontier itself, and is not sent.
        cell = np.arange(1, state.cells[0].size)
        follows = np.where(cell < self.window, cell - 1, cell - self.window)

        def in_row(own: Guesses, frontier: Array, limit: Array) -> Draft:
            starts = own.pool[:, 0] == frontier
            (best,) = jnp.nonzero(starts, size=self.guesses, fill_value=_NONE)
            depth = jnp.arange(context.extent.depth)
            real = (best != _NONE)[:, None] & (depth < limit)[None, :]
            tree = _trie(own.pool[best, 1 : len(depth) + 1], real, context.k)
            at = tree.count + cell - 1
            parents = jnp.where(follows == 0, -1, tree.count + follows - 1).astype(jnp.int32)
            return tree.replace(
                tokens=tree.tokens.at[at].set(own.cells.ravel()[1:]),
                parents=jnp.asarray(tree.parents).at[at].set(parents),
                probes=(limit > 0) * len(cell),
            )

        frontier = context.policy.history.last
        draft = jax.vmap(in_row)(state, frontier, context.limit)
        going = context.limit > 0
        cells = state.cells.at[:, 0, 0].set(jnp.where(going, frontier, state.cells[:, 0, 0]))
        return draft, Guesses(cells, state.pool, jnp.where(going, draft.count - 1, -2))

    def observe(self, state: Guesses, context: Context, feedback: Feedback) -> Guesses:
        """Adds a row of guesses from the target's logits, and pools the n-grams that it ends."""

        def in_row(own: Guesses, best: Int[Array, " nodes"]) -> Guesses:
            last_row = own.cells.size - self.window + jnp.arange(self.window)
            nodes = jnp.where(last_row == 0, 0, own.frontier_at + 1 + last_row)
            cells = jnp.concatenate([own.cells, best[nodes][None, :]])
            is_again = (own.pool[:, None] == cells.T[None, :]).all(axis=2).any(axis=1)
            pool = jnp.concatenate([cells.T, jnp.where(is_again[:, None], _NONE, own.pool)])
            moved = Guesses(cells[1:], pool[:_POOL], jnp.int32(-2))
            return jax.tree.map(lambda a, b: jnp.where(own.frontier_at > -2, a, b), moved, own)

        return jax.vmap(in_row)(state, lax.argmax(feedback.logits, 2, jnp.int32))

    def extent(self, k: int | None) -> Extent:
        """Returns a size that holds `guesses` n-grams and all the probes."""
        depth = self.ngram - 1 if k is None else min(k, self.ngram - 1)
        probes = (self.ngram - 1) * self.window - 1
        return Extent(depth, self.guesses * depth + probes, branches=True, picked=True)

    def check(self, target: Card) -> None:
        """Raises ValueError if a field is out of range."""
        for name, least in ("window", 1), ("ngram", 2), ("guesses", 1):
            integer(name, getattr(self, name), minimum=least, maximum=MAX_K)

    def label(self, greedy: bool) -> str:
        """Returns "lookahead"."""
        return "lookahead"


def _trie(chains: Int[Array, "n depth"], real: Bool[Array, "n depth"], width: int) -> Draft:
    """Returns one row's chains as a tree, in which chains with a common prefix share its nodes."""
    chain, depth = jnp.indices(chains.shape)
    owner = jnp.cumprod(chains[:, None] == chains[None, :], axis=2).argmax(axis=1)
    kept = real & (owner == chain)
    place = kept.cumsum(dtype=jnp.int32).reshape(chains.shape) - 1
    parents = jnp.pad(place[owner, depth][:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    at, blank = jnp.where(kept, place, width), jnp.zeros(width, jnp.int32)
    return Draft(
        blank.at[at].set(chains, mode="drop"),
        kept.sum(dtype=jnp.int32),
        parents=(blank - 1).at[at].set(parents, mode="drop"),
    )
