"""Small versions of the benchmarks' architectures. Each gives a model, and a function that draws inputs."""

import torch
from torch import nn

_LAYERS = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


def _images(*shape):
    return lambda: (torch.randn(shape),)


def _resnet_stages(*blocks):
    stem = nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def _shortcut():
    return nn.Sequential(nn.Conv2d(16, 32, 1, 2, bias=False), nn.BatchNorm2d(32))


def resnet_basic():
    from torchvision.models.resnet import BasicBlock

    return _resnet_stages(BasicBlock(16, 16), BasicBlock(16, 32, 2, _shortcut())), _images(1, 3, 24, 24)


def resnet_bottleneck():
    from torchvision.models.resnet import Bottleneck

    return _resnet_stages(Bottleneck(16, 8, 2, _shortcut()), Bottleneck(32, 8)), _images(2, 3, 16, 16)


def resnext():
    """Its maps shrink to one pixel, where most taps see only padding."""
    from timm.models.resnet import Bottleneck

    groups = {"cardinality": 4, "base_width": 32}
    return _resnet_stages(Bottleneck(16, 8, 2, _shortcut(), **groups), Bottleneck(32, 8, **groups)), _images(4, 3, 7, 7)


def swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], 16, [2, 1], [2, 2], [4, 4], num_classes=10), _images(1, 3, 32, 32)


def swinir():
    """Its width of 20 and heads of 10 are unaligned."""
    from spandrel.architectures.SwinIR import SwinIR

    sizes = {"img_size": 8, "window_size": 4, "depths": [2], "embed_dim": 20, "num_heads": [2], "mlp_ratio": 2}
    return SwinIR(upscale=2, upsampler="pixelshuffle", **sizes), _images(1, 3, 8, 8)


def vit():
    from timm.models import VisionTransformer

    return VisionTransformer(16, 4, num_classes=10, embed_dim=32, depth=2, num_heads=2), _images(2, 3, 16, 16)


def bert():
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(num_attention_heads=2, **_LAYERS)), lambda: (torch.randint(1, 50, (2, 12)),)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = LlamaConfig(tie_word_embeddings=True, use_cache=False, **heads, **_LAYERS)
    return LlamaForCausalLM(config), lambda: (torch.randint(1, 50, (1, 12)),)


class _DenoiseStep(nn.Module):
    def __init__(self):
        from diffusers import ControlNetModel, UNet2DConditionModel

        super().__init__()
        shared = {
            "block_out_channels": (16, 16),
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "mid_block_type": "UNetMidBlock2D",
            "layers_per_block": 1,
            "cross_attention_dim": 8,
            "attention_head_dim": 2,
            "norm_num_groups": 2,
        }
        self.unet = UNet2DConditionModel(up_block_types=("UpBlock2D", "UpBlock2D"), **shared)
        self.controlnet = ControlNetModel(conditioning_embedding_out_channels=(4, 8), **shared)

    def forward(self, latents, timestep, text, hint):
        down, mid = self.controlnet(latents, timestep, text, hint, conditioning_scale=0.5, return_dict=False)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
        return self.unet(latents, timestep, text, **residuals)


def controlnet():
    """The latent height is odd, so upsampling is not by two."""

    def draw():
        return torch.randn(1, 4, 5, 4), torch.randint(1, 1000, ()), torch.randn(1, 3, 8), torch.rand(1, 3, 10, 8)

    return _DenoiseStep(), draw
