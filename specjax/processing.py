"""From a model's logits to the distribution that tokens are drawn from."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from specjax.state import Settings


def is_distribution(logits: Float[Array, "*rows vocab"]) -> Bool[Array, "*rows"]:
    """False where logits hold NaN or +inf, or rule out every token."""
    return (logits < jnp.inf).all(axis=-1) & (logits > -jnp.inf).any(axis=-1)


def process(
    logits: Float[Array, "batch *rows vocab"], settings: Settings
) -> Float[Array, "batch *rows vocab"]:
    """Applies each row's temperature, in at least float32.

    Temperature 0 gives a point mass on the first of the highest logits. Logits that are no
    distribution count as uniform, so that no NaN travels further.
    """
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    logits = jnp.where(is_distribution(logits)[..., None], logits, 0)
    temperature = jnp.expand_dims(settings.temperature, range(1, logits.ndim)).astype(logits.dtype)
    token = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    greedy = jnp.where(token == logits.argmax(axis=-1, keepdims=True), 0, -jnp.inf)
    centred = logits - logits.max(axis=-1, keepdims=True)
    return jnp.where(temperature > 0, centred / jnp.where(temperature > 0, temperature, 1), greedy)
