"""The zoo's models by name: `LIBRARY/FAMILY`. None needs a download."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from benchmarks.zoo import from_diffusers, from_timm, from_torchvision, from_transformers
from benchmarks.zoo.specimen import Specimen
from compiler.support.errors import UsageError

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# The slowest come first, so that the workers end together.
_LIBRARIES: dict[str, Any] = {
    "diffusers": from_diffusers,
    "torchvision": from_torchvision,
    "timm": from_timm,
    "transformers": from_transformers,
}
NAMES = [f"{library}/{family}" for library, module in _LIBRARIES.items() for family in module.FAMILIES]


def select(patterns: Sequence[str]) -> list[str]:
    """A pattern is a name, either half of one, or a glob. With none, all are selected."""

    def matches(name: str, pattern: str) -> bool:
        return any(fnmatchcase(part, pattern) for part in (name, *name.split("/")))

    for pattern in patterns:
        if not any(matches(name, pattern) for name in NAMES):
            raise UsageError(f"No model is called {pattern!r}. --list shows their names.")
    return [name for name in NAMES if not patterns or any(matches(name, pattern) for pattern in patterns)]


@torch.no_grad()
def build(name: str, device: str, dtype: torch.dtype) -> Specimen:
    library, family = name.split("/")
    torch.manual_seed(0)
    specimen = _LIBRARIES[library].build(family)
    model = specimen.model
    for parameter in model.parameters():
        if not parameter.any():  # Zeros would hide a dropped bias or branch.
            parameter.normal_(0, 0.02)
    if any(isinstance(each, _BATCH_NORMS) for each in model.modules()):
        _calibrate(specimen)
    nn.Module.to(model.eval(), device, dtype)
    return specimen


def _calibrate(specimen: Specimen) -> None:
    """Real statistics keep activations within float16's range, and make a wrong fold show."""
    scout = copy.deepcopy(specimen.model).eval()  # The model's own first call is left for the compiler.
    norms = [each for each in scout.modules() if isinstance(each, _BATCH_NORMS)]
    for norm in norms:
        norm.train().momentum = 1.0
    args, kwargs = specimen.inputs("cpu", torch.float32)
    scout(*args, **kwargs)
    for norm in norms:
        if norm.running_var is not None:  # So small a batch can have next to none.
            norm.running_var += norm.running_var.mean() + 1e-3
    specimen.model.load_state_dict(scout.state_dict())
