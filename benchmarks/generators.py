"""Workloads for `generate()`. Each one's input is a batch of prompts."""

import torch
from torch import nn

from benchmarks.building import Inputs, Workload, ready

_NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_LLAMAS = {  # Those of SmolLM2-135M, Llama 3.2 1B and Llama 3.1 8B.
    "135m": ((49152, 576, 1536, 30, 9), 3, True),
    "1b": ((128256, 2048, 8192, 16, 32), 8, True),
    "8b": ((128256, 4096, 14336, 32, 32), 8, False),
}


def _llama(size: str, batch: int, length: int) -> Workload:
    def workload(device: str) -> tuple[nn.Module, Inputs]:
        from transformers import AutoModelForCausalLM, LlamaConfig

        sizes, key_heads, is_tied = _LLAMAS[size]
        config = LlamaConfig(
            **dict(zip(_NAMES, sizes, strict=True)),
            num_key_value_heads=key_heads,
            tie_word_embeddings=is_tied,
            max_position_embeddings=16384,
        )
        torch.manual_seed(0)
        with torch.device(device):  # In float32 on the host, the largest would take minutes.
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return model.eval(), lambda: (torch.randint(3, 30000, (batch, length), device=device),)

    return workload


def _whisper(device: str) -> tuple[nn.Module, Inputs]:
    """The shape of whisper-base, on thirty seconds of sound."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = ready(WhisperForConditionalGeneration(WhisperConfig(d_model=512, **stacks)), device, torch.float16)
    return model, lambda: (torch.randn(1, 80, 3000, device=device, dtype=torch.float16),)


GENERATORS: dict[str, Workload] = {
    "llama-135m": _llama("135m", 1, 32),
    "llama-1b": _llama("1b", 1, 32),
    "llama-8b": _llama("8b", 1, 32),
    "llama-1b-long": _llama("1b", 4, 8000),
    "llama-1b-b32": _llama("1b", 32, 32),
    "whisper-base": _whisper,
}
