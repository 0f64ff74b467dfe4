"""Hugging Face transformers: here what tracing needs, and from `generation` on what `generate()` does."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.configuration_utils import PretrainedConfig

from compiler.capture.aten_tracing import LIBRARY_OPS
from compiler.ir.grouped_op import grouped_mm

# For an encoder-decoder model it copies the configuration, which torch 2.11 cannot trace.
PURE_METHODS = (getattr(PretrainedConfig, "get_text_config", None),)

_RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
HAS_KNOWN_CACHES = (5, 12) <= _RELEASE < (6, 0)
HAS_KNOWN_LOOP = _RELEASE <= (5, 27)
"""A step is checked against the model. Nothing checks our loop against a later release's."""
OWN_STEPS = {"get_compiled_call": lambda fast, *args, **kwargs: fast.__call__}
"""On a GPU, `generate()` would hand a static cache's steps to torch.compile."""


def set_up_test(function: Any) -> Callable[[Any], bool] | None:
    """A model that returns hidden states first installs hooks, under a lock. They do nothing unless a call asks."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    if function is not None and function is getattr(capturing, "maybe_install_capturing_hooks", None):
        return lambda model: getattr(model, "_output_capturing_hooks_installed", False)
    return None


def _grouped_mm_fallback(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """What its experts call while traced, except in bfloat16. The original reads `offs` on the host."""
    is_in_group = torch.arange(input.size(0), device=input.device)[:, None] < offs[-1]
    return torch.where(is_in_group, grouped_mm(input, weight, offs.int()), 0)


LIBRARY_OPS["transformers.grouped_mm_fallback"] = _grouped_mm_fallback
