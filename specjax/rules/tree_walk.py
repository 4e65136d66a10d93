"""Finding one's way in a draft, for a chain too. The frontier is node 0, and draft i node i + 1."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax.core.draft import Draft
from specjax.rules.base import Decision

Nodes = Int[Array, " batch"]
Probabilities = Float[Array, "batch vocab"]


def at(by_node: Array, node: Nodes) -> Array:
    return by_node[jnp.arange(len(node)), node]


def by_node(by_draft: Array, first: bool | int = 0) -> Array:
    """With an entry for the frontier in front."""
    return jnp.pad(by_draft, ((0, 0), (1, 0)), constant_values=first)


def first_child(draft: Draft, node: Nodes, among: Bool[Array, "batch k"]) -> Nodes:
    """0 where there is none."""
    children = by_node(draft.drafted & (draft.parent_nodes == node[:, None]) & among)
    return jax.lax.argmax(children.astype(jnp.int32), 1, jnp.int32)


def next_child(draft: Draft, node: Nodes, after: Nodes) -> Nodes:
    return first_child(draft, node, jnp.arange(draft.tokens.shape[1])[None, :] >= after[:, None])


def proposal(draft: Draft, node: Nodes, p: Probabilities) -> tuple[Probabilities, Array, Array]:
    """The q that a node's token was drawn from, and that token's probability under p and q."""
    chosen = jax.nn.one_hot(at(by_node(draft.tokens), node), p.shape[1], dtype=p.dtype)
    q = chosen if draft.logits is None else jax.nn.softmax(at(draft.logits, node - 1))
    q = jnp.nan_to_num(q).astype(p.dtype)  # an id outside the vocabulary has no mass anywhere
    return q, (p * chosen).sum(axis=1), (q * chosen).sum(axis=1)


def excess(p: Probabilities, q: Probabilities, weight: Array) -> tuple[Probabilities, Array]:
    """max(weight * p - q, 0) scaled to sum to 1, or p if it is all 0; and its sum before that."""
    mass = jnp.maximum(weight[:, None] * p - q, 0)
    total = mass.sum(axis=1, keepdims=True)
    return jnp.where(total > 0, mass / jnp.where(total > 0, total, 1), p), total[:, 0]


def untested(draft: Draft, dtype: DTypeLike) -> Float[Array, "batch k+1"]:
    """`Decision.chances` before any test, by node."""
    return jnp.full((len(draft.count), draft.tokens.shape[1] + 1), -1, dtype)


def ending_at(draft: Draft, node: Nodes, token: Int[Array, " batch"]) -> Decision:
    """Keeps the path to `node`, having used up an acceptance draw for every draft."""
    draws = jnp.tile(draft.count[:, None], (1, draft.tokens.shape[1] + 1))
    decision = Decision(node, token, draws, from_residual=next_child(draft, node, node) > 0)
    if draft.parents is None:
        return decision
    on_path = at(draft.ancestry, node)
    path = jnp.argsort(~on_path, axis=1, stable=True).astype(jnp.int32)
    return decision.replace(accepted=on_path.sum(axis=1, dtype=jnp.int32) - 1, path=path)
