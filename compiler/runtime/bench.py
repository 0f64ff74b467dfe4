"""One kernel alone, on made-up operands: what a tuning worker checks and times."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from compiler import kernels
from compiler.candidate import Candidate
from compiler.device import TARGETS, describe
from compiler.domains import make_operands
from compiler.errors import KernelError
from compiler.runtime.checking import Expectation, run_poisoned
from compiler.runtime.launch import Kernel, Machine
from compiler.spec import KernelSpec


class Bench:
    def __init__(self, spec: KernelSpec, device: torch.device) -> None:
        """On a CPU the kernels for sm90 run in the interpreter, which checks them but cannot time them."""
        on_gpu = device.type == "cuda"
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu and device.index is None else device
        gpu = describe(device) if on_gpu else TARGETS["sm90"]
        self._spec, self._machine = spec, Machine(device, gpu, not on_gpu, starts_early=gpu.capability >= 90)
        self._outputs: list[Tensor] | None = None
        generator = torch.Generator(device).manual_seed(0)
        self._inputs = make_operands(spec, generator)
        with _tf32(spec.tf32):
            self._expectation = Expectation(spec.graph, self._inputs, device, spec.tf32)

    def load(self, candidate: Candidate) -> Callable[[], None]:
        """A launch on the current stream. Raises `KernelError` unless the candidate gives the right answer."""
        if reason := kernels.objection(self._spec, candidate, self._machine.device):
            raise KernelError(reason)
        kernel = Kernel(self._spec, candidate, self._machine)
        with _tf32(self._spec.tf32):
            outputs = run_poisoned(kernel, self._inputs, self._machine.torch_device)
        self._expectation.check(outputs)
        self._outputs = None if kernel.allocates else list(outputs)
        return functools.partial(self._launch, kernel, self._outputs)

    def check_again(self) -> None:
        """After many launches back to back, a race that one launch hid has had its chance to show."""
        outputs, self._outputs = self._outputs, None
        if outputs:
            self._expectation.check(outputs)

    def _launch(self, kernel: Kernel, outputs: list[Tensor] | None) -> None:
        with _tf32(self._spec.tf32):
            kernel(self._inputs, outputs)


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
