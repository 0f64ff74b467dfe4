"""Models whose first call converts an attribute for good, as `self.mean = self.mean.type_as(x)` does.

They are compiled as they will be after that call. The model itself changes when the user makes it, as in eager.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.module.check import Baseline
from compiler.module.example import Example
from compiler.module.reachable import Replacement
from compiler.module.training import baseline_of


class Conversions:
    def __init__(self, replacements: Sequence[Replacement]) -> None:
        self._replacements = replacements

    def make(self) -> None:
        with torch.inference_mode():  # It alone may write to every kind of tensor.
            for holder, key, old, new in self._replacements:
                if holder.get(key) is old:
                    holder[key] = new
                    new.data.copy_(old)

    def undo(self) -> None:
        for holder, key, old, new in self._replacements:
            if holder.get(key) is new:
                holder[key] = old


def settled_baseline(forward: Callable[..., Any], example: Example) -> tuple[Baseline, Conversions | None]:
    """Any conversions are left made."""
    baseline = baseline_of(forward, example)
    replacements = baseline.changes.replacements
    if not replacements or not all(_is_conversion(each.old, each.new) for each in replacements):
        return baseline, None
    conversions, settled = Conversions(replacements), None
    conversions.make()
    try:
        settled = baseline_of(forward, example)
    finally:
        if settled is None or settled.changes:
            conversions.undo()
    return (baseline, None) if settled.changes else (settled, conversions)


def _is_conversion(old: Any, new: Any) -> bool:
    if not all(type(each) is Tensor and each.layout == torch.strided and not each.requires_grad for each in (old, new)):
        return False
    return (old.dtype, old.device) != (new.dtype, new.device) and not old.is_meta and torch.equal(old.to(new), new)
