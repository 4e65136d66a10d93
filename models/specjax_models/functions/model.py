"""A user's own functions and weights as a `Model`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from specjax_models.contract.card import Card
from specjax_models.contract.model import Block
from specjax_models.contract.versions import (
    Stamp,
    Version,
    named_leaves,
    require_alike,
    stamped,
    version_of,
)
from specjax_models.devices.backends import Backend
from specjax_models.devices.forking import require_unforked
from specjax_models.functions.explicit_axes import replicated
from specjax_models.functions.rescoring import recompute, score_with_retries
from specjax_models.functions.slots import SlotCache, Slots

Apply = Callable[[Any, Array], Array]
MakeCache = Callable[[int, int], Any]
Extend = Callable[[Any, Any, Array, Slots], tuple[Array, Any]]


@dataclasses.dataclass(frozen=True)
class Functions:
    """As `from_function` was given them. `axes` has the slots' axis in each leaf of the cache."""

    apply: Apply
    head: Apply | None
    embed: Apply | None
    cache: MakeCache | None
    extend: Extend | None
    axes: tuple[int, ...]


class FunctionModel(struct.PyTreeNode):
    """Implements `specjax_models.Model`. Without a `head`, its features are its logits."""

    params: Any = struct.field(repr=False)
    stamp: Stamp = struct.field(repr=False)
    card: Card = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False, repr=False)
    functions: Functions = struct.field(pytree_node=False, repr=False)

    @property
    def version(self) -> Version | None:
        return version_of(self)

    def with_params(self, params: Any, *, version: Version | None = None) -> Self:
        """This model with other weights, laid out like `params`. Nothing is copied or compiled.

        `version` is an integer or a string that names these weights. By default they get a random
        name.
        """
        require_alike(self.params, params := on_device(params))
        card, stamp = stamped(self.card, version)
        return self.replace(params=params, card=card, stamp=stamp)

    def forward(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch length vocab"]:
        """One plain pass without a cache, which `jax.grad` can differentiate."""
        require_unforked()
        return self._head(self.functions.apply(self.params, tokens))

    def empty_cache(self, batch: int, capacity: int) -> SlotCache:
        make = self.functions.cache or (lambda *shape: jnp.zeros(shape, jnp.int32))
        return SlotCache(make(batch, capacity), jnp.zeros(batch, jnp.int32), self.functions.axes)

    def extend(
        self, cache: SlotCache, block: Block
    ) -> tuple[Float[Array, "batch width features"], SlotCache]:
        block = block.replace(tokens=self._known(block.tokens))
        if self.functions.extend is None or block.is_text:
            return self._score(cache, block)
        return score_with_retries(self._score, cache, block)

    def embed(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows features"]:
        if self.functions.embed is None:
            raise ValueError(f"{self.card.name!r} has no embedding: give from_function an `embed`")
        embedded = self.functions.embed(
            self.params, self._known(tokens).reshape(_two(tokens.shape))
        )
        return replicated(embedded).reshape(*tokens.shape, embedded.shape[-1])

    def logits(
        self, features: Float[Array, "*rows features"], live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows vocab"]:
        *rows, width = features.shape
        logits = self._head(features.reshape(*_two(tuple(rows)), width))
        return replicated(logits).reshape(*rows, self.card.vocab_size)

    def commit(
        self,
        cache: SlotCache,
        length: Int[Array, " batch"],
        path: Int[Array, "batch _"] | None = None,
    ) -> SlotCache:
        return (cache if path is None else cache.compact(path)).replace(length=length)

    def _score(
        self, cache: SlotCache, block: Block
    ) -> tuple[Float[Array, "batch width features"], SlotCache]:
        context = self.card.context_length
        slots = Slots.of(block, cache.length, cache.capacity, context)
        if (extend := self.functions.extend) is None:
            features = recompute(self._apply, cache.buffers[:, :context], cache.length, block)
            buffers = slots.write(cache.buffers, block.tokens)
        else:
            own = jax.tree.map(lambda leaf: leaf, cache.buffers)  # it may assign to a dict
            features, buffers = extend(self.params, own, block.tokens, slots)
        return replicated(features), cache.replace(buffers=buffers)

    def _apply(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch length features"]:
        return replicated(self.functions.apply(self.params, tokens))

    def _head(self, features: Float[Array, "batch length _"]) -> Float[Array, "batch length vocab"]:
        head = self.functions.head
        logits = features if head is None else head(self.params, features)
        return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))

    def _known(self, tokens: Int[Array, "*rows"]) -> Int[Array, "*rows"]:
        """Padding may hold any id, and Flax embeds one that is out of range as NaN."""
        return jnp.clip(tokens, 0, self.card.vocab_size - 1)


def on_device(params: Any) -> Any:
    """The same JAX arrays in new containers, which a later update in place does not reach."""
    require_unforked()
    for name, leaf in named_leaves(params).items():
        if not isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | int | float):
            raise TypeError(
                f"params must be a pytree of arrays, and {name or 'it'} is {leaf!r:.60}"
            )
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), params)


def _two(rows: tuple[int, ...]) -> tuple[int, int]:
    """Any leading axes as [batch, length], which is what the user's functions know."""
    return math.prod(rows[:1]), math.prod(rows[1:])
