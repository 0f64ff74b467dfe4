"""What a user may ask for with `precision`, and the formats that a layer can have."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch

from compiler.ir.device import Device
from compiler.lowering.value import FLOAT8
from compiler.support.errors import UsageError

_DEFAULT_ERROR = 0.05
_NATS_AN_ERROR = 0.2  # So the default allows a hundredth of a nat, which is about 1% in perplexity.


@dataclass(frozen=True)
class Format:
    weights: str
    narrows_activations: bool = False

    @property
    def name(self) -> str:
        return self.weights + ("" if self.narrows_activations else " weights")

    @property
    def dtype(self) -> torch.dtype:
        """Of the tensor that holds the codes."""
        return {"float8": FLOAT8, "int8": torch.int8, "int4": torch.int32}[self.weights]

    @property
    def largest(self) -> int:
        return {"float8": 448, "int8": 127, "int4": 8}[self.weights]

    @property
    def bits(self) -> int:
        return 4 if self.weights == "int4" else 8


_LADDERS = {
    "float8": (Format("float8"), Format("float8", True)),
    "int8": (Format("int8"), Format("int8", True)),
    "int4": (Format("int8"), Format("int8", True), Format("int4")),
}
"""For each precision, from the most exact format to the least."""


@dataclass(frozen=True)
class Precision:
    name: str
    max_error: float
    weights: WeakValueDictionary[Any, Any] = field(default_factory=WeakValueDictionary, compare=False, repr=False)
    """The narrow copies, which all graphs of the model share."""
    gains: dict[Any, float] = field(default_factory=dict, compare=False, repr=False)
    """The shares of their time that layers were last measured to save, for graphs that cannot be timed."""

    @staticmethod
    def of(name: object, max_error: Any, freeze: bool) -> Precision | None:
        if name is None:
            if max_error is not None:
                raise UsageError('max_error bounds what precision= may cost. Add precision="float8", or leave it out.')
            return None
        if not isinstance(name, str) or name not in _LADDERS:
            raise UsageError(f"Unknown precision {name!r}. Use one of: {', '.join(_LADDERS)}.")
        if not freeze:
            raise UsageError("precision narrows the weights once, so it needs freeze=True (--freeze). Add that.")
        max_error = _DEFAULT_ERROR if max_error is None else max_error
        if isinstance(max_error, bool) or not isinstance(max_error, int | float) or not 0 < max_error < math.inf:
            raise UsageError(f"max_error is {max_error!r}. Give a relative error above 0, such as 0.05.")
        return Precision(name, float(max_error))

    def __reduce__(self) -> tuple[Any, ...]:
        return Precision, (self.name, self.max_error)

    @property
    def max_divergence(self) -> float:
        return _NATS_AN_ERROR * self.max_error

    def require(self, device: Device) -> None:
        if self.name == "float8" and device.is_gpu and device.capability < 89:
            others = " or ".join(f'"{name}"' for name in _LADDERS if name != self.name)
            raise UsageError(f"{device.name} ({device.arch}) has no float8. Use precision={others}.")

    def formats_on(self, device: Device) -> list[Format]:
        multiplies = device.has_tensor_cores or not device.is_gpu
        return [each for each in _LADDERS[self.name] if multiplies or not each.narrows_activations]
