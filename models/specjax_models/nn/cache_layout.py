"""This module decides which cache each of a model's layers uses, and its place in that cache."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from specjax_models.devices.backends import Backend
from specjax_models.nn.composite_cache import CompositeCache
from specjax_models.nn.decoder_layer import DecoderLayer, ExpertCount, Layers
from specjax_models.nn.kinds import Borrowed, Mixer, Routed, Store, place_among
from specjax_models.nn.layers import Layer

#: The cache of a model's one `Store`, such as a `KVCache`, or else a `CompositeCache`.
ModelCache = Any


class CacheLayout:
    """A `CacheLayout` gives one cache to all layers whose mixers have equal stores.

    A model with one store and no experts has that store's cache. Any other has a `CompositeCache`,
    whose parts bear the stores' names. A second store of one name is called after its first layer,
    as in `kv_from_5`.

    Raises:
        ValueError: If a mixer borrows from a layer that is not earlier, or has no store of its own.
    """

    def __init__(self, kinds: Sequence[DecoderLayer]) -> None:
        self._mixers = [kind.mixer for kind in kinds]
        self._layers: dict[Store, list[int]] = {}
        self._names: dict[Store, str] = {}
        for layer, store in enumerate(mixer.store for mixer in self._mixers):
            if isinstance(store, Borrowed):
                if not any(store.layer in layers for layers in self._layers.values()):
                    raise ValueError(
                        f"layer {layer} borrows the cache of layer {store.layer}, which must be an "
                        "earlier layer with a store of its own"
                    )
            elif store is not None:
                is_taken = store.name in self._names.values()
                name = f"{store.name}_from_{layer}" if is_taken else store.name
                self._names.setdefault(store, name)
                self._layers.setdefault(store, []).append(layer)
        self._has_experts = any(isinstance(kind.feed_forward, Routed) for kind in kinds)
        self._is_composite = self._has_experts or len(self._names) != 1

    def empty(self, weights: Layers, backend: Backend, batch: int, capacity: int) -> ModelCache:
        """Returns the model's empty cache."""
        parts = {
            self._names[store]: store.empty(
                [self._mixers[i] for i in own], weights.parts(own[0]), backend, batch, capacity
            )
            for store, own in self._layers.items()
        }
        if not self._is_composite:
            return parts.popitem()[1]
        experts_read = jnp.zeros(batch, jnp.int32) if self._has_experts else None
        return CompositeCache({}, jnp.zeros(batch, jnp.int32), experts_read).with_parts(parts)

    def place(self, mixer: Mixer, layer: Layer) -> Layer:
        """Returns the place of a layer, whose index may be traced, in the cache that it gets."""
        if isinstance(mixer.store, Borrowed):
            return self.place(self._mixers[mixer.store.layer], mixer.store.layer)
        return 0 if mixer.store is None else place_among(self._layers[mixer.store], layer)

    def handed_to(self, mixer: Mixer, cache: ModelCache) -> Any:
        """Returns a mixer's part of the model's cache, or None if it has no store."""
        if (name := self._name(mixer)) is None:
            return None
        return cache.part(name) if self._is_composite else cache

    def updated(
        self, cache: ModelCache, mixer: Mixer, part: Any, experts: ExpertCount
    ) -> ModelCache:
        """Returns the model's cache with the part that a mixer returned, and the experts added."""
        if (name := self._name(mixer)) is not None:
            cache = cache.with_parts({name: part}) if self._is_composite else part
        if experts is None:
            return cache
        return cache.replace(experts_read=cache.experts_read + experts)

    def _name(self, mixer: Mixer) -> str | None:
        if isinstance(mixer.store, Borrowed):
            return self._name(self._mixers[mixer.store.layer])
        return None if mixer.store is None else self._names[mixer.store]
