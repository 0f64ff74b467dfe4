"""A later call may bring other values, or another kind of argument, than the example."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from tests.contract.public.support import close


def test_huge_and_infinite_values(compiled, device):
    """Functions whose textbook formula overflows stay finite, and infinities come out as in eager."""

    def model(x):
        unary = x.asinh(), x.abs().add(1).acosh(), x.sinh(), F.softplus(x), F.logsigmoid(x), x.tanh(), x.sigmoid()
        return *unary, x.cumsum(1), x.logsumexp(1), torch.logaddexp(x, x.flip(1))

    fast = compiled(model, (torch.randn(4, 3, device=device),))
    x = torch.tensor(
        [[4e23, -6e24, 1], [89.1, -89.1, 0], [math.inf, math.inf, 2], [-math.inf, -math.inf, -math.inf]], device=device
    )
    close(fast(x), model(x))


def test_signed_zeros(compiled, device):
    """0.0 and -0.0 are different arguments, and -0.0 + 0.0 is +0.0."""

    def model(x, zero):
        return 1 / (x.ceil() + torch.zeros_like(x)), 1 / (x * zero)

    fast = compiled(model, (torch.rand(4, device=device) + 1, 0.0))
    x = torch.tensor([-0.3, 0.4, -0.7, 2.0], device=device)
    for zero in (0.0, -0.0, 0.0):
        close(fast(x, zero), model(x, zero))


def test_lazily_negated_and_conjugated_inputs(compiled, device):
    """z.conj() and z.conj().imag have the strides of z and z.imag, and other values."""

    def model(z, part):
        return (z * z).imag + 1, part * 2 + 1

    z = torch.randn(5, dtype=torch.complex64, device=device)
    fast = compiled(model, (z, z.imag))
    for args in ((z, z.imag), (z.conj(), z.imag), (z, z.conj().imag)):
        close(fast(*args), model(*args))


def test_numpy_code_keeps_numpy_rules(compiled, device):
    """NumPy calls within the model give NumPy's answer on values that the example did not have."""

    def model(x, volumes):
        return x * torch.from_numpy(np.cbrt(volumes) + np.fix(volumes)).to(x.device)

    x = torch.ones(3, device=device)
    fast = compiled(model, (x, np.array([1, 8, 27], np.float32)), may_run_eagerly=True)
    for volumes in ([1, 8, 64], [1.75, 2.75, 3.75], [-8, -1, 27]):
        volumes = np.array(volumes, np.float32)
        close(fast(x, volumes), model(x, volumes))


def test_tensor_subclass_arguments(compiled, device):
    """A subclass's __torch_function__ runs once for each op, and its type reaches the result."""

    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result * 2 if func is torch.sin else result

    def model(x):
        return torch.sin(x) + 1

    fast = compiled(model, (torch.randn(5, device=device),))
    for _ in range(4):
        x = torch.randn(5, device=device).as_subclass(Doubling)
        got, want = fast(x), model(x)
        assert type(got) is type(want), type(got)
        close(got.as_subclass(torch.Tensor), want.as_subclass(torch.Tensor))
