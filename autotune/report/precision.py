"""What `precision` chose for one graph."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from compiler.ir.serialization import dtype_name
from compiler.support.units import counted

if TYPE_CHECKING:
    from compiler.engine.narrowing import Narrowing, Tried


@dataclass(frozen=True)
class LayerReport:
    name: str
    format: str
    """Such as `int8 weights`, or `float8` where the activations are narrow too, or its own dtype."""
    full_us: float | None
    time_us: float | None
    """Timed alone. None where it was not."""


@dataclass(frozen=True)
class FormatTrial:
    """One set of formats. Its time and bytes are those of the linear layers alone."""

    narrow_layers: int
    ms: float | None
    nbytes: int
    error: float
    divergence: float | None
    """For a language model: the mean Kullback-Leibler divergence of the next token, in nats."""

    @staticmethod
    def of(tried: Tried) -> FormatTrial:
        return FormatTrial(tried.layers, tried.ms, tried.nbytes, *tried.distance)


@dataclass(frozen=True)
class PrecisionReport:
    inputs: str
    precision: str
    max_error: float
    chosen: FormatTrial
    tried: list[FormatTrial]
    layers: list[LayerReport]

    @staticmethod
    def of(found: Narrowing, inputs: str) -> PrecisionReport | None:
        if found.chosen is None:
            return None
        layers = []
        for layer in found.layers:
            format = found.formats.get(layer)
            times = (found.times_us.get((layer, each)) for each in (None, format))
            layers.append(LayerReport(layer.name, format.name if format else dtype_name(layer.dtype), *times))
        chosen, tried = FormatTrial.of(found.chosen), list(map(FormatTrial.of, found.tried))
        return PrecisionReport(inputs, found.precision.name, found.precision.max_error, chosen, tried, layers)

    @property
    def summary(self) -> str:
        counts = Counter(layer.format for layer in self.layers)
        formats = ", ".join(f"{counted(count, 'layer')} in {name}" for name, count in counts.most_common())
        divergence = self.chosen.divergence
        tokens = "" if divergence is None else f", and the next token's distribution moves by {divergence:.2g} nats"
        return f"{formats}; on these inputs the error is {self.chosen.error:.2g} of {self.max_error:g} allowed{tokens}"
