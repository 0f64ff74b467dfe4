"""Compiles a plain function of tensors without Dynamo, and compares it with eager."""

import torch

from compiler.capture.decompositions import decompositions, keeping_ops_whole
from compiler.capture.fx_import import import_fx
from compiler.capture.tracing_private import functionalize
from compiler.engine.pipeline import compile_program
from compiler.engine.program import Program
from compiler.engine.settings import Settings
from compiler.ir.layout import same_layout
from compiler.verify.accuracy import judge
from compiler.verify.reference import Upcasting

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)


class _Traced(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return as_list(self.function(*tensors))


def as_list(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


def trace(function, inputs):
    with torch.no_grad(), keeping_ops_whole():
        return functionalize(_Traced(function), inputs, decompositions())


def capture(function, inputs, weights=()):
    return import_fx(trace(function, inputs).graph, weights)


class Compiled:
    """On the CPU its kernels run in the interpreter. A kernel that fails raises."""

    def __init__(self, function, inputs, device, weights=(), **settings):
        self._traced = trace(function, inputs)
        executor = "interpreter" if device == "cpu" else "auto"
        captured = import_fx(self._traced.graph, weights)
        options = Settings(strict=True, executor=executor, **settings)
        self.program = compile_program(Program(captured, inputs, options))
        self.executable = self.program.executable

    def __call__(self, *inputs):
        with torch.no_grad():
            return list(self._traced.call(inputs, self.program))

    def assert_generated(self):
        assert not self.executable.fallbacks, self.executable.fallbacks
        assert not self.executable.notes, self.executable.notes
        assert self.executable.triton_kernels > 0


def expected(function, inputs):
    """Eager's outputs, and the reference's."""
    with torch.no_grad():
        eager = as_list(function(*inputs))
        with Upcasting(torch.float64):
            return eager, as_list(function(*inputs))


def problems(ours, eager, reference, names=None):
    """What is wrong with each output, by the accuracy rule."""
    rows = zip(names or range(len(eager)), ours, eager, reference, strict=True)
    verdicts = {name: judge([got], [theirs], [exact]) for name, got, theirs, exact in rows}
    return {name: verdict.problem for name, verdict in verdicts.items() if not verdict.right}


def check(function, make_inputs, device, names=None, **settings):
    """Compile on one set of inputs, and compare with eager on another."""
    torch.manual_seed(0)
    compiled = Compiled(function, make_inputs(), device, **settings)
    inputs = make_inputs()
    ours, (eager, reference) = compiled(*inputs), expected(function, inputs)
    found = problems(ours, eager, reference, names)
    assert not found, found
    for got, theirs in zip(ours, eager, strict=True):
        assert same_layout(got.shape, got.stride(), theirs.stride()) or not theirs.is_contiguous()
    compiled.assert_generated()
    return compiled


def random(shape, dtype, device="cpu"):
    """Drawn on the CPU, so that every device sees the same values."""
    if dtype.is_floating_point:
        return (torch.randn(shape, dtype=torch.float64) * 2).to(dtype).to(device)
    low, high = (0, 2) if dtype == torch.bool else (-9 if dtype.is_signed else 0, 10)
    return torch.randint(low, high, shape).to(dtype).to(device)
