"""Fourteen models of other families than the ten that the compiler was written on. Seeded random weights."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.building import Inputs, Workload, from_timm, from_torchvision, ready, vision

Draw = Callable[[str, torch.dtype], Tensor]
"""One input, on a device and for a model of a dtype."""


class _Positional(nn.Module):
    def __init__(self, inner: nn.Module, keywords: list[str], result: str, fixed: dict[str, Any]) -> None:
        super().__init__()
        self.inner, self.keywords, self.result, self.fixed = inner, keywords, result, fixed

    def forward(self, *tensors: Tensor) -> Tensor:
        return getattr(self.inner(**dict(zip(self.keywords, tensors, strict=True)), **self.fixed), self.result)


def _with_keywords(
    build: Callable[[], nn.Module], dtype: torch.dtype, result: str, draws: dict[str, Draw], **fixed: Any
) -> Workload:
    def workload(device: str) -> tuple[nn.Module, Inputs]:
        torch.manual_seed(0)
        with torch.device(device):
            model = _Positional(build(), list(draws), result, fixed)
        return ready(model, device, dtype), lambda: tuple(draw(device, dtype) for draw in draws.values())

    return workload


def _transformer(name: str, **options: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        kind = getattr(import_module("transformers"), name)
        return kind(kind.config_class(**options))

    return build


def _normal(*shape: int) -> Draw:
    return lambda device, dtype: torch.randn(shape, device=device, dtype=dtype)


def _ids(batch: int, length: int) -> Draw:
    return lambda device, dtype: torch.randint(5, 30000, (batch, length), device=device)


def _padded_text(batch: int, length: int) -> dict[str, Draw]:
    """Each text fills between a third and all of its row."""

    def mask(device: str, dtype: torch.dtype) -> Tensor:
        lengths = torch.randint(length // 3, length, (batch, 1), device=device)
        return (torch.arange(length, device=device) < lengths).long()

    return {"input_ids": _ids(batch, length), "attention_mask": mask}


def _sd3() -> nn.Module:
    from diffusers import SD3Transformer2DModel

    sizes = {"num_layers": 8, "num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 96}
    return SD3Transformer2DModel(**sizes)


def _vae_decoder() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, up_block_types=("UpDecoderBlock2D",) * 4, block_out_channels=(128, 256, 512, 512))


class UNet3d(nn.Module):
    """As in medical segmentation: four levels, instance norms, and transposed convolutions on the way up."""

    def __init__(self) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(map(self._stage, (1, 32, 64, 128), (32, 64, 128, 256)))
        self.upsamplers = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, stride=2) for width in (128, 64, 32))
        self.decoders = nn.ModuleList(self._stage(2 * width, width) for width in (128, 64, 32))
        self.classifier = nn.Conv3d(32, 4, 1)

    @staticmethod
    def _stage(channels: int, width: int) -> nn.Module:
        stage = nn.Sequential()
        for given in (channels, width):
            stage.append(nn.Conv3d(given, width, 3, padding=1)).append(nn.InstanceNorm3d(width, affine=True))
            stage.append(nn.LeakyReLU())
        return stage

    def forward(self, volume: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for encoder in self.encoders:
            levels.append(encoder(nn.functional.max_pool3d(levels[-1], 2) if levels else volume))
        features = levels.pop()
        for upsample, decoder in zip(self.upsamplers, self.decoders, strict=True):
            features = decoder(torch.cat([upsample(features), levels.pop()], dim=1))
        return self.classifier(features)


class DeepLab(nn.Module):
    def __init__(self) -> None:
        from torchvision.models.segmentation import deeplabv3_resnet50

        super().__init__()
        self.segmenter = deeplabv3_resnet50(weights_backbone=None)

    def forward(self, images: Tensor) -> Tensor:
        return self.segmenter(images)["out"]


_STATES = "last_hidden_state"
_QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "tie_word_embeddings": True}
FIELD_WORKLOADS: dict[str, Workload] = {
    "dinov2-s-518px": _with_keywords(
        _transformer("Dinov2Model", hidden_size=384, num_attention_heads=6, image_size=518),
        torch.float16,
        _STATES,
        {"pixel_values": _normal(8, 3, 518, 518)},
    ),
    "t5-base-b8": _with_keywords(
        _transformer("T5Model", d_model=768, d_ff=3072, num_layers=12, num_heads=12),
        torch.bfloat16,
        _STATES,
        _padded_text(8, 256) | {"decoder_input_ids": _ids(8, 64)},
        use_cache=False,
    ),
    "modernbert-b8": _with_keywords(_transformer("ModernBertModel"), torch.bfloat16, _STATES, _padded_text(8, 1024)),
    "qwen3-0.6b-4k": _with_keywords(
        _transformer("Qwen3ForCausalLM", num_attention_heads=16, num_key_value_heads=8, **_QWEN3),
        torch.bfloat16,
        "logits",
        {"input_ids": _ids(1, 4096)},
        use_cache=False,
        logits_to_keep=1,
    ),
    "wav2vec2-b4": _with_keywords(
        _transformer("Wav2Vec2Model"), torch.float16, _STATES, {"input_values": _normal(4, 160_000)}
    ),
    "segformer-b4": _with_keywords(
        _transformer("SegformerForSemanticSegmentation", num_labels=19),
        torch.float16,
        "logits",
        {"pixel_values": _normal(4, 3, 512, 512)},
    ),
    "minilm-fp32-b64": _with_keywords(
        _transformer("BertModel", hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
        torch.float32,
        _STATES,
        _padded_text(64, 93),
    ),
    "sd3-dit-1024px": _with_keywords(
        _sd3,
        torch.bfloat16,
        "sample",
        {
            "hidden_states": _normal(2, 16, 128, 128),
            "encoder_hidden_states": _normal(2, 154, 4096),
            "pooled_projections": _normal(2, 2048),
            "timestep": lambda device, dtype: 1000 * torch.rand(2, device=device),
        },
    ),
    "vae-decoder-512px": vision(_vae_decoder, (1, 4, 64, 64), torch.float16),
    "unet3d-96px": vision(UNet3d, (2, 1, 96, 96, 96), torch.float16),
    "deeplab-b4": vision(DeepLab, (4, 3, 520, 520), torch.float16),
    "densenet121-b32": vision(from_torchvision("densenet121"), (32, 3, 224, 224), torch.float16),
    "mobilenetv3-fp32-b8": vision(from_torchvision("mobilenet_v3_large"), (8, 3, 224, 224), torch.float32),
    "regnety-b32": vision(from_timm("regnety_032"), (32, 3, 224, 224), torch.float16),
}
