"""Takes a small call's tensors and true sizes into a bucket with one launch. Torch needs one for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from torch import Tensor

from compiler.build.pool import build
from compiler.ir.graph import TensorType
from compiler.ir.layout import BITS, is_dense
from compiler.kernels.pad_in import pad_in_source
from compiler.runtime.launch import Machine, launcher_of
from compiler.support.torch_private import current_stream_id

_MOST_ELEMENTS = 1 << 17  # Beyond this the copy outweighs its launch, and torch's is wider.
_MOST_TENSORS = 8


class PadIn:
    """`targets` and `vectors` are the bucket's static inputs, which must outlive it."""

    def __init__(self, targets: Sequence[Tensor], vectors: Sequence[Tensor], machine: Machine) -> None:
        self._machine = machine
        self._source = pad_in_source(list(map(TensorType.of, targets)), list(map(len, vectors)))
        self._fixed = [(each.data_ptr(), each.stride()) for each in targets]
        self._addresses = [each.data_ptr() for each in vectors]
        build(self._source, machine.device)  # Beside the plan's kernels.

    @staticmethod
    def suits(sources: Sequence[Tensor], targets: Sequence[Tensor], vectors: Sequence[Tensor]) -> bool:
        """Whether it can copy tensors like `sources`, and would gain by it."""
        if len({each.device for each in (*sources, *targets, *vectors)}) > 1:
            return False
        if len(targets) > _MOST_TENSORS or not any(map(Tensor.numel, targets)):
            return False
        if any(each.is_conj() or each.is_neg() for each in sources):
            return False
        types = map(TensorType.of, targets)
        return all(each.dtype.itemsize in BITS and each.numel <= _MOST_ELEMENTS and is_dense(each) for each in types)

    def __call__(self, sources: Sequence[Tensor], values: Sequence[Sequence[int]]) -> None:
        """`values` has the bits of each vector's elements."""
        arguments: list[int] = []
        for source, (address, strides) in zip(sources, self._fixed, strict=True):
            arguments += source.data_ptr(), address, *source.shape, *source.stride(), *strides
        for address, bits in zip(self._addresses, values, strict=True):
            arguments += address, *bits
        self._launch(current_stream_id(self._machine.torch_device.index), *arguments)

    @cached_property
    def _launch(self) -> Callable[..., None]:
        return launcher_of(self._source, self._machine)
