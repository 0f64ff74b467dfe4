"""`nbtune demo`: tunes ResNet-18 on a GPU. Without one, shows its kernels and checks a small model's."""

import torch
from rich.console import Console
from rich.syntax import Syntax
from torch import nn

import nbtune
from autotune.report.report import Report
from compiler.build import has_triton
from compiler.support.errors import summarize

_BUDGET_SECONDS = 60


class SmallNet(nn.Module):
    """One residual block: small enough for Triton's interpreter."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
        self.head = nn.Linear(width, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.stem(image)
        features = torch.relu(self.block(features) + features)
        return self.head(features.mean((2, 3)))


def main() -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    torch.manual_seed(0)
    name, model = _main_model(console)
    image = torch.randn(1, 3, 224, 224)
    if torch.cuda.is_available():
        _tune_on_gpu(console, name, model, image)
    else:
        _show_on_cpu(console, name, model, image)


def _main_model(console: Console) -> tuple[str, nn.Module]:
    try:
        import torchvision
    except Exception as error:  # One that was built for another torch raises a RuntimeError.
        console.print(f"A small model stands in for ResNet-18 ({summarize(error)}). To fix: pip install torchvision")
        return "a small model", SmallNet().eval()
    return "ResNet-18", torchvision.models.resnet18().eval()


def _tune_on_gpu(console: Console, name: str, model: nn.Module, image: torch.Tensor) -> None:
    console.rule(f"Tuning {name} for up to {_BUDGET_SECONDS} s")
    fast = nbtune.autotune(model.cuda().half(), image.cuda().half(), budget=_BUDGET_SECONDS, freeze=True)
    _show_kernel(console, fast.report)
    console.rule("Report")
    console.print(repr(fast.report))
    console.print("\nThe winners are saved in the config file, so the next run starts from them.")


def _show_on_cpu(console: Console, name: str, model: nn.Module, image: torch.Tensor) -> None:
    console.rule(f"No GPU found: planning {name}, and generating its kernels for an H100")
    report = nbtune.compile(model, image, freeze=True, strict=True, target="sm90" if has_triton() else None).report
    console.print(repr(report))
    _show_kernel(console, report)

    console.rule("Checking a small model's kernels in Triton's interpreter")
    if has_triton():
        small = nbtune.compile(SmallNet().eval(), torch.randn(1, 3, 16, 16), executor="interpreter", strict=True)
        console.print(repr(small.report))
        _show_kernel(console, small.report)
    else:
        console.print("Skipped: Triton is not installed, so no generated kernel was built or run.")

    console.rule("What needs a GPU")
    console.print(
        "Running the generated kernels at speed, tuning them and replaying them as one CUDA graph all need a GPU.\n"
        "Here the plan ran on PyTorch's own CPU kernels, so the times above say nothing of a GPU's."
    )


def _show_kernel(console: Console, report: Report) -> None:
    generated = [kernel for kernel in report.kernels if kernel.source]
    if not generated:
        return
    kernel = max(generated, key=lambda kernel: ("tl.dot" in kernel.source, kernel.label.count("+"), kernel.count))
    console.rule(f"One of its {len(generated)} generated kernels")
    console.print(Syntax(kernel.source, "python", theme="ansi_dark"))
