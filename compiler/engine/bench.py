"""One kernel alone, on made-up operands: what a tuning worker checks and times."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.fusion.spec import KernelSpec
from compiler.ir.device import TARGETS, describe
from compiler.ir.graph import sources_of
from compiler.ir.layout import allocate
from compiler.kernels import registry
from compiler.kernels.anchors.gemm_problem import GemmProblem
from compiler.kernels.candidate import Candidate
from compiler.lowering.index import ZERO
from compiler.runtime.launch import Kernel, Machine
from compiler.support.errors import KernelError
from compiler.verify.checking import Expectation, run_poisoned
from compiler.verify.domains import make_operands

SPILLS = "it spills too many registers"
# CUDA keeps this much for every thread that the GPU can hold. Each further kilobyte takes 270 MB of an H100, for good.
_LOCAL_BYTES = 1024
_MOST_COPIES = 128
_PAST_THE_CACHE = 1.5  # The copies of the weights take this many times the L2 cache's size.


def bench_machine(device: torch.device, disabled: frozenset[str] = frozenset()) -> Machine:
    """On a CPU the kernels for sm90 run in the interpreter, which checks them but cannot time them."""
    if device.type != "cuda":
        return Machine(device, TARGETS["sm90"], interprets=True)
    device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    return Machine(device, describe(device)).with_options(disabled)


class Bench:
    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        self._spec, self._machine = spec, bench_machine(device)
        device = self._machine.torch_device
        self._outputs: list[Tensor] | None = None
        generator = torch.Generator(device).manual_seed(0)
        self._inputs = make_operands(spec, generator)
        with _tf32(spec.tf32):
            self._expectation = Expectation(spec.graph, self._inputs, device, spec.tf32)
        self._operand_sets = operand_sets(spec, self._inputs, device)
        self.period = len(self._operand_sets)

    def load(self, candidate: Candidate) -> Callable[[], None]:
        """A launch on the current stream. Raises `KernelError` unless the candidate gives the right answer."""
        if reason := registry.objection(self._spec, candidate, self._machine.device):
            raise KernelError(reason)
        kernel = Kernel(self._spec, candidate, self._machine)
        if kernel.local_bytes > _LOCAL_BYTES and candidate != registry.suggestions(self._spec, self._machine.device)[0]:
            raise KernelError(SPILLS)
        with _tf32(self._spec.tf32):
            outputs = run_poisoned(kernel, self._inputs, self._machine.torch_device)
        self._expectation.check(outputs)
        self._outputs = None if kernel.allocates else list(outputs)
        return functools.partial(self._launch, kernel, itertools.cycle(self._operand_sets), self._outputs)

    def check_again(self) -> None:
        """After many launches back to back, a race that one launch hid has had its chance to show."""
        outputs, self._outputs = self._outputs, None
        if outputs:
            self._expectation.check(outputs)

    def _launch(self, kernel: Kernel, operand_sets: Iterator[list[Tensor]], outputs: list[Tensor] | None) -> None:
        with _tf32(self._spec.tf32):
            kernel(next(operand_sets), outputs)


def operand_sets(spec: KernelSpec, inputs: Sequence[Tensor], device: torch.device) -> list[list[Tensor]]:
    """For launches to take turns with. They have enough copies of the weights to miss the L2 cache, as in a model."""
    weights = _streamed_weights(spec)
    weight_bytes = sum(spec.graph.inputs[place].type.nbytes for place in weights)
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0
    copies = math.ceil(_PAST_THE_CACHE * cache_bytes / weight_bytes) if weight_bytes else 1
    sets = [list(inputs) for _ in range(copies if 1 < copies <= _MOST_COPIES else 1)]
    for operands, place in itertools.product(sets[1:], weights):
        operands[place] = allocate(spec.graph.inputs[place].type, inputs[place].device).copy_(operands[place])
    return sets


def _streamed_weights(spec: KernelSpec) -> list[int]:
    """The right operands of a GEMM, where they are most of what it reads."""
    if spec.kind not in ("matmul", "gemv", "convolution"):
        return []
    rights = [GemmProblem.of(spec).right(anchor, ZERO, ZERO, ZERO).operand for anchor in spec.anchors]
    read = {node for right in rights for node in sources_of(right)}
    places = [place for place, node in enumerate(spec.graph.inputs) if node in read and 0 not in node.type.strides]
    return places if 2 * sum(spec.graph.inputs[place].type.nbytes for place in places) > spec.nbytes else []


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """A worker has none of the user's flags, so the spec stands in for them."""
    flags: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)
    before = [flag.allow_tf32 for flag in flags]
    try:
        for flag in flags:
            flag.allow_tf32 = allowed
        yield
    finally:
        for flag, value in zip(flags, before, strict=True):
            flag.allow_tf32 = value
