"""A model's decoding step at fixed sizes, as a module that holds its KV cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from compiler.frontend.decoding.cursor import OFFSET, TOKEN
from compiler.frontend.decoding.replayed import plain_modes
from compiler.frontend.libraries.transformers.caches import FixedLayer
from compiler.frontend.libraries.transformers.step_call import CACHE, ENCODED, SOURCE_MASK, StepCall
from compiler.runtime.copying import copy_all, zero_all


class Sizes(NamedTuple):
    rows: int
    capacity: int
    source: int

    def __str__(self) -> str:
        source = f" from {self.source}" if self.source else ""
        return f"a decoding step, for up to {self.rows}x{self.capacity} tokens{source}"


class Step(nn.Module):
    """Its tensors are parameters, since a plan only borrows those: `release` frees them at once."""

    def __init__(self, call: StepCall, sizes: Sizes, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.sizes, self.names, self.constants, self.call = sizes, call.names, call.constants, forward
        self.windows = call.windows
        rows, capacity, source = sizes
        with plain_modes():
            self.own: Any = nn.ModuleList(_stores(layer, rows, capacity) for layer in call.layers)
            self.cross: Any = nn.ModuleList(_stores(layer, rows, source) for layer in call.cross_layers)
            self.length = _like(call.tokens.long(), ())
            self.per_token = nn.ParameterDict(
                {name: _like(each, (*each.shape[:-2], rows, 1)) for name, each in call.per_token.items()}
            )
            self.mask = None if call.mask is None else _like(call.mask, (rows, capacity))
            self.source_mask = None if call.source_mask is None else _like(call.source_mask, (rows, source))
            self.encoded = None
            if call.encoded is not None:
                length = call.encoded.shape[1] if call.source_mask is None else source
                self.encoded = _like(call.encoded, (rows, length, *call.encoded.shape[2:]))
        self._shapes = [(each, each.shape) for each in self.parameters()]

    def forward(self, cursor: Tensor) -> Tensor:
        offset = cursor[OFFSET, 0]
        length = self.length + offset
        layers = zip(self.own, self.windows, strict=True)
        cache = Cache(layers=[FixedLayer(list(stores), length, window is not None) for stores, window in layers])
        given = {name: each + offset if name == self.names.positions else each for name, each in self.per_token.items()}
        given[self.names.tokens] = cursor[TOKEN, :, None]
        if self.mask is not None:
            given[self.names.mask] = self.mask * (torch.arange(self.sizes.capacity, device=cursor.device) <= length)
        if self.source_mask is not None:
            given[SOURCE_MASK] = self.source_mask
        if self.encoded is not None:
            given[ENCODED] = BaseModelOutput(last_hidden_state=self.encoded)
        if len(self.cross):
            cross = [FixedLayer(list(stores), self.sizes.source) for stores in self.cross]
            cache = EncoderDecoderCache(cache, Cache(layers=cross))
        logits: Tensor = self.call(**given, **self.constants, **{CACHE: cache}).logits
        return logits[:, -1]

    def release(self) -> None:
        with plain_modes():
            for each, _ in self._shapes:
                each.data = each.new_empty(0)

    def clear(self) -> None:
        """Hidden slots must be finite: a library's attention multiplies them by zero."""
        with plain_modes():
            for each, shape in self._shapes:
                if each.shape != shape:
                    each.data = each.new_empty(shape)
            zero_all([each for each, _ in self._shapes])

    def load(self, call: StepCall, offset: int) -> None:
        """So that a cursor with this offset makes that call."""
        batch, length = call.batch, call.length
        pairs = [*_places(self.own, call.layers, length), *_places(self.cross, call.cross_layers, call.source_length)]
        copy_all([target for target, _ in pairs], [source for _, source in pairs])
        self.length.fill_(length - offset)
        for name, each in call.per_token.items():
            shift = offset * (name == self.names.positions)
            self.per_token[name].copy_(each[..., :1, :] - shift)[..., :batch, :] = each - shift
        if self.mask is not None:
            self.mask.fill_(1)[:batch, : length + 1] = call.mask
        if self.source_mask is not None and call.source_mask is not None:
            self.source_mask.fill_(1)[:batch] = 0
            self.source_mask[:batch, : call.source_length] = call.source_mask
        if self.encoded is not None and call.encoded is not None:
            self.encoded[:batch, : call.encoded.shape[1]] = call.encoded

    def store(self, call: StepCall, steps: int) -> None:
        """Adds what that many steps have written to the call's own cache."""
        for stores, layer in zip(self.own, call.layers, strict=True):
            new = slice(call.length, call.length + steps)
            layer.update(stores[0][0, : call.batch, :, new], stores[-1][-1, : call.batch, :, new])


def _like(tensor: Tensor, shape: Sequence[int]) -> nn.Parameter:
    return nn.Parameter(torch.zeros(tuple(shape), dtype=tensor.dtype, device=tensor.device), requires_grad=False)


def _stores(layer: Any, rows: int, capacity: int) -> nn.ParameterList:
    keys, values = layer.keys, layer.values
    kinds = [(2, keys)] if (keys.shape, keys.dtype) == (values.shape, values.dtype) else [(1, keys), (1, values)]
    return nn.ParameterList(_like(each, (count, rows, each.shape[1], capacity, each.shape[3])) for count, each in kinds)


def _places(all_stores: Any, layers: Sequence[Any], length: int) -> Iterator[tuple[Tensor, Tensor]]:
    """A sliding window has kept only its last tokens, and a static cache has room left."""
    for stores, layer in zip(all_stores, layers, strict=True):
        first, last = stores[0], stores[-1]
        for store, half, tensor in ((first, 0, layer.keys), (last, len(last) - 1, layer.values)):
            if tensor.shape[2] > length:
                tensor = tensor[:, :, :length]
            strides = store.stride()  # One view for each, since a small model's first token waits for them all.
            start = half * strides[0] + (length - tensor.shape[2]) * strides[3]
            yield store.as_strided(tensor.shape, strides[1:], start), tensor
