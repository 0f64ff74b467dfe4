"""A model's compiled samplers, one for each kind."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler.frontend.compilation import Compilation
from compiler.frontend.decoding.replayed import Refused, Replayed, plain_modes
from compiler.frontend.decoding.sampler import Sampler
from compiler.frontend.key import call_key
from compiler.runtime.copying import copy_all

_SPREAD = 8.0  # Of made-up logits. With few likely tokens, no rounding moves one across top-p's edge.


class Samplers:
    def __init__(self, compilation: Compilation) -> None:
        self._compilation, self._settings = compilation, replace(compilation.settings, freeze=False)
        self._compiled: OrderedDict[Hashable, Replayed] = OrderedDict()

    def ready(self, wanted: Sampler, dtype: torch.dtype, cursor: Tensor) -> tuple[Sampler, Callable[..., Any]]:
        """A sampler with `wanted`'s values, and what calls it. One that cannot be compiled runs as Python."""
        key = wanted.kind, dtype, call_key((), {}, False)[0]
        try:
            if key not in self._compiled:
                self._compiled[key] = self._compile(wanted, dtype, cursor)
                if len(self._compiled) > self._settings.max_plans:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(key)
            sampler: Any = self._compiled[key].module
            bound = self._compiled[key].bind()
        except Refused as refusal:
            self._compilation.notes[f"generate() chooses its tokens in torch's own kernels. {refusal}"] = None
            return wanted, wanted.forward
        if sampler is not wanted:
            copy_all(list(sampler.buffers()), list(wanted.buffers()))
        return sampler, bound

    def _compile(self, sampler: Sampler, dtype: torch.dtype, cursor: Tensor) -> Replayed:
        shape, generator = (cursor.shape[1], len(sampler.ends)), torch.Generator(cursor.device).manual_seed(0)
        with plain_modes():
            logits = torch.empty(shape, dtype=dtype, device=cursor.device).normal_(0, _SPREAD, generator=generator)
        label = f"a sampler, for {shape[0]}x{shape[1]} logits"
        return Replayed(sampler, [logits, cursor], self._compilation, self._settings, label)
