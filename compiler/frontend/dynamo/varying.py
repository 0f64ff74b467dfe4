"""What a trace is to make symbolic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

_DYNAMIC = ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices", "_dynamo_unbacked_indices")
_MARKS = ("_dynamo_", "_has_dynamo_", "_specialize_on")


class NotGeneral(Exception):
    """A graph cannot be compiled with its symbols. It may still be without."""


class Floats:
    """The Python floats that a model's traces have read, by where they were found. One that has changed is an input."""

    def __init__(self) -> None:
        self._first: dict[str, float] = {}
        self._varying: set[str] = set()
        self.rigid: set[str] = set()
        """Those with which the model could not be traced as inputs."""

    def varies(self, source: str, value: float) -> bool:
        if self._first.setdefault(source, value) != value:
            self._varying.add(source)
        return source in self._varying


@dataclass(frozen=True)
class Varying:
    floats: Floats = field(default_factory=Floats)
    dims: Mapping[int, frozenset[int]] = field(default_factory=dict)
    """By a tensor's position in the call: the dimensions that were seen to vary."""
    has_floats: bool = False
    """Whether a float among the arguments was seen to vary."""
    is_broad: bool = False
    """Whether to make the arguments' other dimensions symbolic too, which spares a trace when they vary later."""
    is_steady: bool = False
    """Whether the latest calls had one size, which therefore gets a plan with no padding."""
    is_promised: bool = False
    """Whether the call is the largest of a range, all of which is to be ready."""
    may_be_whole: bool = True
    """False if the model has graph breaks even with no symbols."""
    fixed: set[tuple[int, int]] = field(default_factory=set)
    """Positions and dimensions that stay static, as they are too slow to trace with. A trace may add to them."""

    @property
    def is_partly_fixed(self) -> bool:
        return any(dim in self.dims.get(place, ()) for place, dim in self.fixed)

    def attempts(self, is_whole: bool) -> Iterator[Varying]:
        """The ways to trace a frame, the most general first. One is repeated if its trace has fixed more sizes."""
        for attempt in [self, replace(self, is_broad=False)] if self.is_broad and is_whole else [self]:
            known = None
            while known != self.fixed:
                known = set(self.fixed)
                yield attempt

    def fix(self, place: int, dim: int, rank: int) -> bool:
        """Whether it may be given up. The sizes beside it, other than the batch, are mostly treated alike."""
        promised = self.dims.get(place, frozenset()) if self.is_promised else frozenset()
        if dim not in promised:
            self.fixed.update((place, each) for each in (range(1, rank) if dim else [0]) if each not in promised)
        return dim not in promised


def marked_dims(tensor: Tensor) -> frozenset[int]:
    """Those given to `torch._dynamo.mark_dynamic` or its kin."""
    return frozenset(dim % tensor.dim() for name in _DYNAMIC for dim in vars(tensor).get(name, ()))


def has_attributes(tensor: Tensor) -> bool:
    """Other than the marks that Dynamo puts on tensors."""
    return any(not name.startswith(_MARKS) for name in vars(tensor))
