"""Calls that differ only in their sizes and floats are a family. One trace with symbols can serve them all."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch import Tensor

from compiler.frontend.dynamo.varying import Floats, Varying, marked_dims
from compiler.frontend.specialization import Specialization

_MOST_TRACES = 4  # Beyond this many, a family's sizes are counted one by one.


class Family:
    def __init__(self) -> None:
        self.general: list[Specialization] = []
        """Those that were traced with symbols. Each serves the calls that pass its guards."""
        self.may_be_whole = True
        """False once one of its calls has had graph breaks."""
        self.is_rigid = False
        """Whether tracing with symbols has failed."""
        self.is_marked = self.is_promised = False
        self._traces, self._is_partly_rigid = 0, False
        self._shapes: list[Sequence[int]] | None = None
        self._floats: list[str] = []
        self._dims: dict[int, frozenset[int]] = {}
        self._fixed: set[tuple[int, int]] = set()
        self._has_floats = False
        self._last: Hashable = None
        self._streak = 0

    def observe(self, key: Hashable, tensors: Sequence[Tensor], floats: list[str]) -> None:
        """A call that no specialization serves."""
        self._streak, self._last = self._streak + 1 if key == self._last else 1, key
        if self._shapes is None:
            self._shapes, self._floats = [each.shape for each in tensors], floats
        self._has_floats |= floats != self._floats
        for place, (tensor, first) in enumerate(zip(tensors, self._shapes, strict=True)):
            marked = marked_dims(tensor)
            self.is_marked |= bool(marked)
            if dims := marked.union(dim for dim, size in enumerate(tensor.shape) if size != first[dim]):
                self._dims[place] = dims | self._dims.get(place, frozenset())

    @property
    def varies(self) -> bool:
        return bool(self._dims or self._has_floats) and not self.is_rigid

    @property
    def counts_as_one(self) -> bool:
        """Whether a trace for one of its calls is likely to serve the others."""
        return self.varies and not self._is_partly_rigid and self._traces < _MOST_TRACES

    def has_only_ones(self, tensors: Sequence[Tensor]) -> bool:
        """Whether all that varies is 1 in this call. Its trace may then be static, though others would not."""
        sizes = (tensors[place].shape[dim] for place, dims in self._dims.items() for dim in dims)
        return not self._has_floats and all(size <= 1 for size in sizes)

    def varying(self, floats: Floats) -> Varying:
        """For a trace of its latest call."""
        if not self.varies:
            return Varying(floats, may_be_whole=self.may_be_whole)
        return Varying(
            floats,
            dims=dict(self._dims),
            has_floats=self._has_floats,
            is_broad=bool(self._dims),
            is_steady=self._streak > 1,
            is_promised=self.is_promised,
            may_be_whole=self.may_be_whole,
            fixed=self._fixed,
        )

    def add(self, found: Specialization, is_partly_rigid: bool) -> None:
        self.general, self._traces = [*self.general, found], self._traces + 1
        self._is_partly_rigid |= is_partly_rigid
