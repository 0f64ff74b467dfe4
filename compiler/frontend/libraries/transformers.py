"""Hugging Face transformers."""

from transformers.configuration_utils import PretrainedConfig

# For an encoder-decoder model it copies the configuration, which torch 2.11 cannot trace.
PURE_METHODS = (getattr(PretrainedConfig, "get_text_config", None),)
