"""diffusers' families: each class's config, and the keyword arguments of its call."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.zoo.specimen import Specimen, images, integers, noise

_STEP = integers(1, 1000)
_BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8}
_CROSS = _BLOCKS | {
    "cross_attention_dim": 32,
    "attention_head_dim": 2,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1}
_CODER = _BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
_LATENTS = {"hidden_states": images(4, 16, 16), "timestep": _STEP}
_TEXT = {"encoder_hidden_states": noise(8, 32)}
_IMAGE = {"sample": images(3, 32, 32)}
_NOISY = {"sample": images(4, 16, 16), "timestep": _STEP}

FAMILIES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "AutoencoderKL": (_CODER, _IMAGE),
    "CogVideoXTransformer3DModel": (
        _HEADS
        | {"in_channels": 4, "text_embed_dim": 32, "time_embed_dim": 32, "max_text_seq_length": 8}
        | {"sample_width": 8, "sample_height": 8, "sample_frames": 5},
        _TEXT | {"hidden_states": images(2, 4, 8, 8), "timestep": _STEP},
    ),
    "ControlNetModel": (
        _CROSS | {"conditioning_embedding_out_channels": (16, 32)},
        _NOISY | _TEXT | {"controlnet_cond": images(3, 32, 32)},
    ),
    "DiTTransformer2DModel": (_HEADS | {"sample_size": 16}, _LATENTS | {"class_labels": integers(0, 1000)}),
    "FluxTransformer2DModel": (
        _HEADS
        | {"in_channels": 16, "num_single_layers": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32}
        | {"axes_dims_rope": (8, 12, 12)},
        _TEXT
        | {"hidden_states": noise(16, 16), "pooled_projections": noise(32)}
        | {"timestep": lambda sizes: torch.rand(sizes.batch)}
        | {"img_ids": lambda sizes: torch.rand(16, 3), "txt_ids": lambda sizes: torch.rand(8, 3)},
    ),
    "PixArtTransformer2DModel": (
        _HEADS | {"sample_size": 16, "cross_attention_dim": 64, "caption_channels": 32},
        _LATENTS | _TEXT,
    ),
    "SD3Transformer2DModel": (
        _HEADS
        | {"num_layers": 2, "in_channels": 4, "sample_size": 16, "pos_embed_max_size": 16}
        | {"joint_attention_dim": 32, "caption_projection_dim": 64, "pooled_projection_dim": 32},
        _LATENTS | _TEXT | {"pooled_projections": noise(32)},
    ),
    "SanaTransformer2DModel": (
        _HEADS
        | {"in_channels": 4, "sample_size": 16, "caption_channels": 32, "cross_attention_dim": 64}
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 32},
        _LATENTS | _TEXT,
    ),
    "UNet2DConditionModel": (_CROSS | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}, _NOISY | _TEXT),
    "UNet2DModel": (
        _BLOCKS
        | {"in_channels": 4, "down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        _NOISY,
    ),
    "VQModel": (_CODER, _IMAGE),
    "WanTransformer3DModel": (
        _HEADS | {"in_channels": 4, "text_dim": 32, "ffn_dim": 128, "rope_max_seq_len": 32},
        _TEXT | {"hidden_states": images(4, 2, 8, 8), "timestep": _STEP},
    ),
}


def build(name: str) -> Specimen:
    import diffusers

    config, inputs = FAMILIES[name]
    return Specimen(getattr(diffusers, name)(**config), kwargs=inputs)
