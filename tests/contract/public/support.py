"""Comparisons with eager, small models, and the check that a model really was compiled."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

unfrozen_only = pytest.mark.parametrize("freeze", [False], ids=["guarded"])
"""For a case that changes the model from outside after compiling, which `freeze=True` promises not to do."""


def assert_compiled(report, may_run_eagerly=False):
    """Running eagerly would pass every case. On the CPU, only the interpreter runs generated kernels."""
    assert [fallback for fallback in report.fallbacks if fallback.kind == "failed"] == []
    assert may_run_eagerly or report.triton_kernels > 0 or report.mode == "cpu", report.fallbacks


def assert_refused(function, *args):
    with pytest.raises(Exception):  # noqa: B017  Eager, ATen and a kernel each raise a type of their own.
        function(*args)


def close(got, want, tolerance=1e-4):
    assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def mlp(device):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)


def train_beside_eager(compiled, model, make, steps=3, before=lambda net, step: None, tolerance=1e-4, **options):
    """Results, gradients and state after each of a few steps of SGD are those of an eager twin."""
    twin = copy.deepcopy(model)
    with torch.enable_grad():
        fast = compiled(model, make(0), **options)
        for step in range(steps):
            args, results = make(step), []
            for net in (fast, twin):
                before(net, step)
                net.zero_grad()
                torch.manual_seed(step)
                results.append(net(*args))
                results[-1].sin().sum().backward()
                torch.optim.SGD(net.parameters(), lr=0.05).step()
            close(*results, tolerance)
            close(gradients(model), gradients(twin), tolerance)
            close(model.state_dict(), twin.state_dict(), tolerance)
