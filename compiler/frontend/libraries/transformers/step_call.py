"""Reads a call of the model as a decoding step: one new token for each row of a cache."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from compiler.engine.buckets import rung
from compiler.frontend.decoding.cursor import TOKEN, new_cursor, rows_for
from compiler.frontend.decoding.replayed import Refused, plain_modes
from compiler.frontend.key import call_key
from compiler.frontend.libraries.transformers.caches import filled_layers, halves_of, is_filled, windows_of
from compiler.support.structure import flatten

CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"  # It was renamed.
ENCODED, SOURCE_MASK = "encoder_outputs", "attention_mask"
_SHORTEST_SOURCE = 64


@dataclass(frozen=True)
class Names:
    tokens: str
    mask: str
    positions: str

    @staticmethod
    def of(model: Any) -> Names:
        prefix = "decoder_" * bool(model.config.is_encoder_decoder)
        return Names(f"{prefix}input_ids", f"{prefix}attention_mask", f"{prefix}position_ids")


def is_step(kwargs: dict[str, Any], names: Names) -> bool:
    tokens = kwargs.get(names.tokens)
    is_one_token = isinstance(tokens, Tensor) and tokens.shape[1:] == (1,)
    return is_one_token and is_filled(kwargs.get(CACHE)) and kwargs.get("use_cache") is not False


class StepCall:
    """For a call that `is_step`. Making one may raise `Refused`."""

    def __init__(self, model: Any, kwargs: dict[str, Any]) -> None:
        if not getattr(model, "_can_compile_fullgraph", False):
            raise Refused("transformers does not vouch for this architecture with a cache of a fixed size.")
        self.kwargs, self.names, rest = kwargs, (names := Names.of(model)), dict(kwargs)
        self.tokens, cache, self.mask = rest.pop(names.tokens), rest.pop(CACHE), rest.pop(names.mask, None)
        self.layers, self.cross_layers, *_ = [*map(filled_layers, halves_of(cache)), []]
        self.batch, self.length = len(self.tokens), int(cache.get_seq_length())
        if self.mask is None and not model.config.is_encoder_decoder:  # So that padded prompts need no other step.
            self.mask = self.tokens.new_ones((self.batch, self.length + 1), dtype=torch.int64)
        self.encoded = rest.pop(ENCODED)[0] if self.cross_layers and rest.get(ENCODED) is not None else None
        self.source_mask = self._take_source_mask(model, rest)
        self.per_token = {name: rest.pop(name) for name, value in list(rest.items()) if self._is_per_token(value)}
        self.constants, self.windows = rest, windows_of(self.layers, model.config)
        self._refuse_the_unknown()
        tensors = [each for layer in (*self.layers, *self.cross_layers) for each in (layer.keys, layer.values)]
        self.kind: Hashable = (
            call_key((), rest, model.training)[0],
            tuple((each.shape[1], each.shape[3], each.dtype, each.device) for each in tensors),
            self.windows,
            tuple((name, each.shape[:-2], each.dtype) for name, each in self.per_token.items()),
            *(None if each is None else each.dtype for each in (self.mask, self.source_mask, self.encoded)),
        )
        """Equal for calls that differ only in their batch and their lengths."""

    @property
    def source_length(self) -> int:
        return int(self.cross_layers[0].keys.shape[-2]) if self.cross_layers else 0

    @property
    def source_capacity(self) -> int:
        """Always with some padding, so that the first step's check shows whether the mask hides it."""
        return (
            self.source_length if self.source_mask is None else rung(max(self.source_length + 1, _SHORTEST_SOURCE), 1)
        )

    def cursor(self, offset: int) -> Tensor:
        with plain_modes():
            cursor = new_cursor(self.batch, rows_for(self.batch), offset, self.tokens.device)
            cursor[TOKEN, : self.batch] = self.tokens[:, 0]
        return cursor

    def _take_source_mask(self, model: Any, rest: dict[str, Any]) -> Tensor | None:
        """One with an entry for each of the encoder's results. Only then can those be padded."""
        if self.encoded is None:
            return None
        mask: Tensor | None = rest.get(SOURCE_MASK)
        if mask is None and model.main_input_name == "input_ids":
            mask = self.tokens.new_ones((self.batch, self.source_length))
        if mask is None or mask.shape != (self.batch, self.source_length) or self.encoded.shape[:2] != mask.shape:
            return None
        rest.pop(SOURCE_MASK, None)
        return mask

    def _is_per_token(self, value: Any) -> bool:
        is_integer = isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32)
        return is_integer and value.shape[-2:] in ((self.batch, 1), (1, 1))

    def _refuse_the_unknown(self) -> None:
        if name := next((name for name, value in self.constants.items() if flatten(value)[1]), None):
            raise Refused(f"Each step is given `{name}`.")
        if name := next(
            (name for name in ("output_attentions", "output_hidden_states") if self.kwargs.get(name)), None
        ):
            raise Refused(f"`{name}` is set.")
        if self.mask is not None and getattr(self.mask, "shape", None) != (self.batch, self.length + 1):
            raise Refused("Its attention mask does not have one entry for each token.")
        keys = [layer.keys for layer in (*self.layers, *self.cross_layers)]
        if not self.layers or any(len(each) != self.batch or each.device != self.tokens.device for each in keys):
            raise Refused("Its cache has other rows than its tokens, or lies on another device.")
        if any(layer.keys.shape[-2] != self.source_length for layer in self.cross_layers):
            raise Refused("Its layers attend to sources of different lengths.")
