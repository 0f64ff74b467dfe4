"""Makes workloads: a model with seeded random weights, and a function that draws its inputs."""

from collections.abc import Callable

import torch
from torch import nn

Inputs = Callable[[], tuple[torch.Tensor, ...]]
Workload = Callable[[str], tuple[nn.Module, Inputs]]


def ready(model: nn.Module, device: str, dtype: torch.dtype) -> nn.Module:
    """Replace all-zero parameters, which would hide a dropped bias or branch."""
    model = model.to(device)
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(0, 0.02)
    return model.eval().to(dtype)


def _calibrate(model: nn.Module, sample: torch.Tensor) -> nn.Module:
    """Give batch norms real statistics, so that a wrong fold shows in the output."""
    model = model.to(sample.device)
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1.0
                norm.weight.uniform_(0.3, 0.7)
                norm.bias.normal_(0.3, 0.2)
        model.train()(sample)
    return model


def vision(build: Callable[[], nn.Module], shape: tuple[int, ...], dtype: torch.dtype) -> Workload:
    def workload(device: str) -> tuple[nn.Module, Inputs]:
        torch.manual_seed(0)
        model = build()
        if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
            model = _calibrate(model, torch.randn(max(shape[0], 8), *shape[1:], device=device))
        return ready(model, device, dtype), lambda: (torch.randn(shape, device=device, dtype=dtype),)

    return workload


def text(build: Callable[[], nn.Module], shape: tuple[int, int], dtype: torch.dtype) -> Workload:
    def workload(device: str) -> tuple[nn.Module, Inputs]:
        torch.manual_seed(0)
        return ready(build(), device, dtype), lambda: (torch.randint(1, 30000, shape, device=device),)

    return workload


def from_torchvision(name: str) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import torchvision

        return torchvision.models.get_model(name)

    return build


def from_timm(name: str, **options: int) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import timm

        return timm.create_model(name, **options)

    return build
