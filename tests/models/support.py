"""Compiles whole models as a user does, and compares them with eager."""

from unittest import mock

import torch
from torch import nn

from compiler.engine.program import Program
from compiler.support.structure import flatten, tensors_in
from compiler.support.torch_private import pytree
from compiler.verify.accuracy import judge, reference_dtype
from compiler.verify.reference import Upcasting


def realistic(build, dtype=torch.float32, device="cpu"):
    """Fresh zeros and ones would hide a dropped bias, branch or statistic."""
    torch.manual_seed(0)
    model, draw = build()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter += torch.randn_like(parameter) / 10
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.running_mean.normal_(0, 0.2)
                norm.running_var.uniform_(0.5, 1.5)

    def place(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    return model.eval().to(device, dtype), lambda: pytree.tree_map(place, draw())


def executor_for(device):
    return "interpreter" if device == "cpu" else "auto"


def launches(report):
    """A library product and its epilogue count as one, so that the number is the same on every GPU."""
    return sum(kernel.count for kernel in report.kernels)


def assert_right(fast, model, *args, **kwargs):
    """Also that a compiled program gave the answer, since eager's would pass."""
    with mock.patch.object(Program, "_run", autospec=True, side_effect=Program._run) as run:
        ours = fast(*args, **kwargs)
    assert run.called
    with torch.no_grad():
        eager = model(*args, **kwargs)
        with Upcasting(reference_dtype([tensor.dtype for tensor in tensors_in(eager)])):
            reference = model(*args, **kwargs)
    assert flatten(ours)[0] == flatten(eager)[0]
    assert judge(tensors_in(ours), tensors_in(eager), tensors_in(reference)).problem is None
