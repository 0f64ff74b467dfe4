"""Hugging Face transformers."""

import sys
from collections.abc import Callable
from typing import Any

from transformers.configuration_utils import PretrainedConfig

# For an encoder-decoder model it copies the configuration, which torch 2.11 cannot trace.
PURE_METHODS = (getattr(PretrainedConfig, "get_text_config", None),)


def set_up_test(function: Any) -> Callable[[Any], bool] | None:
    """A model that returns hidden states first installs hooks, under a lock. They do nothing unless a call asks."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    if function is not None and function is getattr(capturing, "maybe_install_capturing_hooks", None):
        return lambda model: getattr(model, "_output_capturing_hooks_installed", False)
    return None
