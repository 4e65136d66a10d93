"""This module holds the functions with which rules move through a draft, be it a tree or a chain.

They work on node numbers. The frontier, which is the last token of the text, is node 0, and draft i
is node i + 1.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax.core import Draft
from specjax.rules.base import Decision

Nodes = Int[Array, " batch"]
Probabilities = Float[Array, "batch vocab"]


def at(by_node: Array, node: Nodes) -> Array:
    """Returns `by_node[row, node[row]]` for each row."""
    return by_node[jnp.arange(len(node)), node]


def by_node(by_draft: Array, first: bool | int = 0) -> Array:
    """Returns an array indexed by draft as one indexed by node, with `first` for the frontier."""
    return jnp.pad(by_draft, ((0, 0), (1, 0)), constant_values=first)


def first_child(draft: Draft, node: Nodes, among: Bool[Array, "batch k"]) -> Nodes:
    """Returns the first child of `node` that is marked in `among`, or 0 if there is none."""
    children = by_node(draft.drafted & (draft.parent_nodes == node[:, None]) & among)
    return jax.lax.argmax(children.astype(jnp.int32), 1, jnp.int32)


def next_child(draft: Draft, node: Nodes, after: Nodes) -> Nodes:
    """Returns the first child of `node` that comes later than node `after`, or 0 if none does."""
    return first_child(draft, node, jnp.arange(draft.tokens.shape[1])[None, :] >= after[:, None])


def proposal(draft: Draft, node: Nodes, p: Probabilities) -> tuple[Probabilities, Array, Array]:
    """Returns the q that a node's token was drawn from, and then p(token) and q(token)."""
    chosen = jax.nn.one_hot(at(by_node(draft.tokens), node), p.shape[1], dtype=p.dtype)
    q = chosen if draft.logits is None else jax.nn.softmax(at(draft.logits, node - 1))
    q = jnp.nan_to_num(q).astype(p.dtype)  # an id outside the vocabulary has no mass anywhere
    return q, (p * chosen).sum(axis=1), (q * chosen).sum(axis=1)


def excess(p: Probabilities, q: Probabilities, weight: Array) -> tuple[Probabilities, Array]:
    """Returns the residual max(weight * p - q, 0), normalised, and its sum before normalising.

    Where the sum is 0, the first result is p.
    """
    mass = jnp.maximum(weight[:, None] * p - q, 0)
    total = mass.sum(axis=1, keepdims=True)
    return jnp.where(total > 0, mass / jnp.where(total > 0, total, 1), p), total[:, 0]


def untested(draft: Draft, dtype: DTypeLike) -> Float[Array, "batch k+1"]:
    """Returns -1 for every node, which in `Decision.chances` means that it was not tested."""
    return jnp.full((len(draft.count), draft.tokens.shape[1] + 1), -1, dtype)


def ending_at(draft: Draft, node: Nodes, token: Int[Array, " batch"]) -> Decision:
    """Returns the decision that keeps the path to `node` and follows it with `token`.

    The decision reports one acceptance draw for every draft, whether or not it was tested.
    """
    draws = jnp.tile(draft.count[:, None], (1, draft.tokens.shape[1] + 1))
    decision = Decision(node, token, draws, from_residual=next_child(draft, node, node) > 0)
    if draft.parents is None:
        return decision
    on_path = at(draft.ancestry, node)
    path = jnp.argsort(~on_path, axis=1, stable=True).astype(jnp.int32)
    return decision.replace(accepted=on_path.sum(axis=1, dtype=jnp.int32) - 1, path=path)
