"""transformers' KV caches: reading theirs, and one of a fixed size that is written in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as theirs

from compiler.frontend.decoding.replayed import Refused

_GROWING = (theirs.DynamicLayer, theirs.DynamicSlidingWindowLayer)
_FIXED = (theirs.StaticLayer, theirs.StaticSlidingWindowLayer)


class FixedLayer(theirs.CacheLayerMixin):  # type: ignore[misc]
    """Each token has the slot of its position. A sliding window is left to the mask.

    `stores` are the keys and the values, stacked if they have one shape, so that one kernel writes both.
    """

    is_compileable = True

    def __init__(self, stores: Sequence[Tensor], length: Tensor | int, is_sliding: bool = False) -> None:
        super().__init__()
        self.stores, self.length, self.is_sliding, self.is_initialized = stores, length, is_sliding, True
        self.keys, self.values = stores[0][0], stores[-1][-1]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        slots = self.length + torch.arange(keys.shape[-2], device=keys.device)
        keys, values = keys.to(self.keys.dtype), values.to(self.values.dtype)  # Under autocast they may be narrower.
        parts = [torch.stack([keys, values])] if len(self.stores) == 1 else [keys[None], values[None]]
        for store, new in zip(self.stores, parts, strict=True):
            store.index_copy_(-2, slots, new)
        self.length = self.length + keys.shape[-2]
        self.keys, self.values = self.stores[0][0], self.stores[-1][-1]
        return self.keys, self.values

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """It is made with its tensors."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Tensor | int:
        return self.length

    def get_max_length(self) -> int:
        return self.stores[0].shape[-2]

    get_max_cache_shape = get_max_length  # Its name in transformers 5.12.


def halves_of(cache: Any) -> list[Any]:
    """The decoder's own cache, and then the one for cross-attention if there is one."""
    if isinstance(cache, theirs.EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def is_unused(value: Any) -> bool:
    if type(value) not in (theirs.DynamicCache, theirs.StaticCache, theirs.EncoderDecoderCache):
        return False
    layers = (layer for half in halves_of(value) for layer in half.layers)
    return all(type(layer) in (*_GROWING, *_FIXED) and not layer.is_initialized for layer in layers)


def is_filled(value: Any) -> bool:
    layers = halves_of(value)[0].layers if isinstance(value, theirs.Cache) else ()
    return any(getattr(layer, "is_initialized", False) for layer in layers)


def grows(cache: Any) -> bool:
    return not any(isinstance(layer, _FIXED) for layer in halves_of(cache)[0].layers)


def windows_of(layers: Sequence[Any], config: Any) -> tuple[int | None, ...]:
    """How many tokens each sliding layer lets attention see. A static one does not say, if it is shorter than that."""
    if any(isinstance(layer, theirs.StaticSlidingWindowLayer) for layer in layers):
        layers = theirs.DynamicCache(config=config).layers[: len(layers)]
    return tuple(getattr(layer, "sliding_window", None) for layer in layers)


def filled_layers(cache: Any) -> list[Any]:
    """Raises `Refused` unless they hold plain keys and values."""
    if type(cache) not in (theirs.DynamicCache, theirs.StaticCache) or cache.offloading:
        raise Refused(f"Its cache is {'offloaded' if cache.offloading else f'a {type(cache).__name__}'}.")
    if other := next((layer for layer in cache.layers if type(layer) not in (*_GROWING, *_FIXED)), None):
        raise Refused(f"Its cache has a {type(other).__name__}, which holds more than keys and values.")
    layers = [layer for layer in cache.layers if layer.is_initialized]
    if layers != cache.layers[: len(layers)] or any(layer.keys.dim() != 4 for layer in layers):
        raise Refused("Some layers of its cache are left empty.")
    return layers
