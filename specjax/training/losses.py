"""This module holds the losses between the drafter's q and the target's p at one position.

They are those of DistillSpec (Zhou et al., 2024). A loss takes the log-probabilities of p and of q,
and the index of the text's next token. Without a target, p is None.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Logs = Float[Array, "*rows vocab"]
Loss = Callable[[Any, Logs, Int[Array, "*rows"]], Float[Array, "*rows"]]


def forward_kl(p: Logs, q: Logs, token: Int[Array, "*rows"]) -> Float[Array, "*rows"]:
    """Returns KL(p || q), which is large where p has mass on a token that q has little on."""
    return (jnp.exp(p) * (p - q)).sum(axis=-1)


def reverse_kl(p: Logs, q: Logs, token: Int[Array, "*rows"]) -> Float[Array, "*rows"]:
    """Returns KL(q || p), which is large where q has mass on a token that p has little on."""
    return forward_kl(q, p, token)


def total_variation(p: Logs, q: Logs, token: Int[Array, "*rows"]) -> Float[Array, "*rows"]:
    """Returns the total variation distance of p and q, which is one minus the acceptance rate."""
    return jnp.abs(jnp.exp(p) - jnp.exp(q)).sum(axis=-1) / 2


def cross_entropy(p: Logs | None, q: Logs, token: Int[Array, "*rows"]) -> Float[Array, "*rows"]:
    """Returns -log q of the text's own token. It is the one loss here that needs no target."""
    return -jnp.take_along_axis(q, token[..., None], axis=-1)[..., 0]


LOSSES: dict[str, Loss] = {
    "forward-kl": forward_kl,
    "reverse-kl": reverse_kl,
    "total-variation": total_variation,
    "cross-entropy": cross_entropy,
}


def loss_for(loss: str | Loss | None, *, has_target: bool) -> Loss:
    """Returns the loss function for a name, a function or None.

    None means the forward KL, or without a target the cross-entropy.

    Raises:
        ValueError: If the name is unknown, or the loss needs a target and there is none.
    """
    if loss is None:
        return forward_kl if has_target else cross_entropy
    if not callable(loss) and not (isinstance(loss, str) and loss in LOSSES):
        raise ValueError(f"unknown loss {loss!r:.60}; give {', '.join(LOSSES)} or a function")
    found = loss if callable(loss) else LOSSES[loss]
    if not has_target and found in (forward_kl, reverse_kl, total_variation):
        raise ValueError(f"the loss {getattr(loss, '__name__', loss)} needs a target")
    return found
