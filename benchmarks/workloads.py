"""The benchmark workloads: public architectures, seeded random weights, no download.

    model, make_inputs = WORKLOADS["resnet18-b1"]("cuda")
    with torch.no_grad():
        model(*make_inputs())      # make_inputs() draws fresh values at each call

Needs torchvision, timm, transformers, diffusers and spandrel (each imported only when used).
"""

from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from benchmarks.building import Inputs, Workload, from_timm, from_torchvision, ready, text, vision
from benchmarks.field import FIELD_WORKLOADS
from benchmarks.generators import GENERATORS
from compiler.support.errors import UsageError, summarize


def _swinir() -> nn.Module:
    from spandrel.architectures.SwinIR import SwinIR

    return SwinIR(
        upscale=4,
        img_size=128,
        window_size=8,
        depths=[6] * 6,
        embed_dim=180,
        num_heads=[6] * 6,
        mlp_ratio=2,
        upsampler="pixelshuffle",
    )


def _bert() -> nn.Module:
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig())


def _llama() -> nn.Module:
    """The shape of SmolLM2-135M: one forward pass over a prompt, without a cache."""
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
            use_cache=False,
        )
    )


def _gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(use_cache=False))


def _whisper(device: str) -> tuple[nn.Module, Inputs]:
    """Thirty seconds of speech through the encoder, and 64 tokens through the decoder."""
    from transformers import WhisperConfig, WhisperModel

    torch.manual_seed(0)
    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    stacks = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = Transcribe(WhisperModel(WhisperConfig(d_model=512, use_cache=False, **stacks)))
    return ready(model, device, torch.float16), lambda: (
        torch.randn(4, 80, 3000, device=device, dtype=torch.float16),
        torch.randint(1, 30000, (4, 64), device=device),
    )


class Transcribe(nn.Module):
    def __init__(self, whisper: nn.Module) -> None:
        super().__init__()
        self.whisper = whisper

    def forward(self, speech: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self.whisper(speech, decoder_input_ids=tokens).last_hidden_state


class DenoiseStep(nn.Module):
    """One step of Stable Diffusion 1.5 with a ControlNet."""

    def __init__(self) -> None:
        from diffusers import ControlNetModel, UNet2DConditionModel

        super().__init__()
        self.unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
        self.controlnet = ControlNetModel(cross_attention_dim=768)

    def forward(
        self, latents: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor, hint: torch.Tensor
    ) -> torch.Tensor:
        down, mid = self.controlnet(latents, timestep, text, hint, conditioning_scale=0.5, return_dict=False)
        return self.unet(
            latents,
            timestep,
            text,
            down_block_additional_residuals=down,
            mid_block_additional_residual=mid,
            return_dict=False,
        )[0]


def _denoise_step(device: str) -> tuple[nn.Module, Inputs]:
    """A 1024x744 picture with classifier-free guidance: the latent height, 93, is odd."""
    torch.manual_seed(0)
    with torch.device(device):
        model = DenoiseStep()
    half: dict[str, Any] = {"device": device, "dtype": torch.float16}
    return ready(model, device, torch.float16), lambda: (
        torch.randn(2, 4, 93, 128, **half),
        torch.randint(1, 1000, (), device=device),
        torch.randn(2, 77, 768, **half),
        torch.rand(2, 3, 744, 1024, **half),
    )


WORKLOADS: dict[str, Workload] = {
    "resnet18-b1": vision(from_torchvision("resnet18"), (1, 3, 224, 224), torch.float16),
    "resnet50-b32": vision(from_torchvision("resnet50"), (32, 3, 224, 224), torch.float16),
    "resnext101-7px": vision(from_timm("resnext101_32x8d", num_classes=2), (64, 3, 7, 7), torch.float32),
    "swin-t-b8": vision(from_torchvision("swin_t"), (8, 3, 224, 224), torch.float16),
    "swinir-x4": vision(_swinir, (1, 3, 128, 128), torch.float16),
    "vit-b-b32": vision(from_timm("vit_base_patch16_224"), (32, 3, 224, 224), torch.bfloat16),
    "bert-b1": text(_bert, (1, 128), torch.float16),
    "bert-b32": text(_bert, (32, 128), torch.float16),
    "llama135m-b1": text(_llama, (1, 128), torch.bfloat16),
    "sd15-controlnet": _denoise_step,
}

MEMORY_WORKLOADS: dict[str, Workload] = {
    "swin-b-512px": vision(from_torchvision("swin_b"), (8, 3, 512, 512), torch.float32),
}
"""Cases with large activations, which join the others when memory is measured."""

OTHER_WORKLOADS: dict[str, Workload] = {
    "gpt2-b4": text(_gpt2, (4, 256), torch.bfloat16),
    "whisper-base-b4": _whisper,
    "efficientnet-b0-b32": vision(from_torchvision("efficientnet_b0"), (32, 3, 224, 224), torch.float16),
    "convnext-t-b16": vision(from_torchvision("convnext_tiny"), (16, 3, 224, 224), torch.float16),
    "resnet101-b32": vision(from_torchvision("resnet101"), (32, 3, 224, 224), torch.float16),
}
"""These run only when named. The compiler's heuristics were not fitted to the first three."""


def find_workload(name: str) -> Workload:
    """One of those above, or the user's own as `MODULE:FUNCTION`."""
    known = WORKLOADS | MEMORY_WORKLOADS | OTHER_WORKLOADS | FIELD_WORKLOADS | GENERATORS
    if name in known:
        return known[name]
    if ":" not in name:
        raise UsageError(f"Unknown workload {name!r}. Use MODULE:FUNCTION, or one of: {', '.join(known)}.")
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot load the workload {name!r}: {summarize(error)}") from None
