"""What every way of running a kernel provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.ir.layout import next_power_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource

Knobs = Mapping[str, int]

# Costs are microseconds. They only have to rank candidates: the tuner measures.
# Rates are an H100's, and `Device.speed` scales them.
LAUNCH_US = 1.3  # An empty kernel in a CUDA graph.
MEMORY_BYTES_PER_US = 2.5e6
_H100_PROCESSORS = 132
_LARGEST_TILE = 32_768


class Variant(ABC):
    name: str

    def __init__(self, spec: KernelSpec, device: Device) -> None:
        self.spec, self.device = spec, device

    @abstractmethod
    def space(self) -> Space | None:
        """Its knobs, or None if it cannot run this kernel on this device."""

    @abstractmethod
    def proposals(self) -> Iterable[tuple[float, Knobs]]:
        """Sensible settings, each with its estimated cost. They need not be feasible."""

    def objection(self, knobs: Knobs) -> str | None:
        """Why this combination of knobs is infeasible, if it is."""
        return None

    @abstractmethod
    def write(self, knobs: Knobs) -> list[KernelSource]:
        """The kernels that it launches."""

    @staticmethod
    def tile_objection(elements: int, warps: int, most_per_thread: int) -> str | None:
        if elements > min(most_per_thread * 32 * warps, _LARGEST_TILE):
            return "a thread would hold too many elements"
        return "most threads would be idle" if warps > 1 and elements < 32 * warps else None

    @property
    def scale(self) -> float:
        """The device's SMs as a share of an H100's."""
        return self.device.processors / _H100_PROCESSORS

    @property
    def bytes_per_us(self) -> float:
        return MEMORY_BYTES_PER_US * self.scale * self.device.speed.memory

    @property
    def memory_us(self) -> float:
        return self.spec.nbytes / self.bytes_per_us


def powers_of_two(smallest: int, largest: int, size: int | None = None) -> tuple[int, ...]:
    """Those in a range, up to the first that covers `size`."""
    largest = largest if size is None else max(smallest, min(largest, next_power_of_two(size)))
    return tuple(1 << bit for bit in range(smallest.bit_length() - 1, largest.bit_length()))
