"""timm's families: each one's smallest member, the side of its input, and options that make it smaller."""

from __future__ import annotations

from typing import Any

from benchmarks.zoo.pruning import pruned
from benchmarks.zoo.specimen import FIRST, Specimen, images

_FLAT = {"img_size": 64, "depth": 1}
_NARROW = _FLAT | {"embed_dim": 64, "num_heads": 2}
_MIXER = {"img_size": 64}
_STAGES = {"depths": (1, 1, 1, 1)}
_LAYERS = {"layers": (1, 1, 1, 1)}

FAMILIES: dict[str, tuple[int, dict[str, Any]]] = {
    "beit_base_patch16_224": (64, _NARROW),
    "cait_xxs24_224": (64, _FLAT),
    "convit_tiny": (64, _FLAT | {"depth": 2, "local_up_to_layer": 1}),
    "convmixer_768_32": (63, {}),
    "convnextv2_atto": (64, _STAGES),
    "cs3darknet_focus_s": (64, {}),
    "davit_tiny": (64, {"depths": (1, 1), "embed_dims": (32, 64), "num_heads": (1, 2)}),
    "deit_tiny_distilled_patch16_224": (64, _FLAT),
    "densenet121": (64, {"block_config": (2, 2)}),
    "ecaresnet26t": (64, _LAYERS | {"channels": (16, 16, 32, 32)}),
    "edgenext_xx_small": (64, {}),
    "efficientvit_b0": (160, {}),  # With fewer tokens, its linear attention divides by almost nothing.
    "ese_vovnet19b_dw": (64, {}),
    "eva02_tiny_patch14_224": (56, _FLAT | {"img_size": 56}),
    "fasternet_t0": (64, _STAGES),
    "focalnet_tiny_srf": (64, {}),
    "gmlp_ti16_224": (64, _MIXER),
    "hgnetv2_b0": (64, {}),
    "hiera_tiny_224": (64, {"img_size": (64, 64), "embed_dim": 32, "stages": (1, 1, 1, 1)}),
    "inception_next_atto": (64, _STAGES),
    "lcnet_035": (64, {}),
    "levit_128s": (64, {"img_size": 64, "depth": (1, 1, 1)}),
    "mambaout_femto": (64, _STAGES),
    "mixer_s16_224": (64, _MIXER),
    "mobilenetv4_conv_small_050": (64, {}),
    "mobileone_s0": (64, {}),
    "mobilevit_xxs": (64, {}),
    "mvitv2_tiny": (64, {"img_size": 64}),
    "test_nfnet": (64, {}),
    "pit_ti_224": (64, {"img_size": 64, "depth": (1, 1, 1)}),
    "poolformer_s12": (64, {}),
    "pvt_v2_b0": (64, _STAGES),
    "rdnet_tiny": (64, {"growth_rates": (16, 32), "num_blocks_list": (2, 2), "is_downsample_block": (None, True)}),
    "repvgg_a0": (64, {}),
    "res2net50_26w_4s": (64, _LAYERS | {"channels": (32, 32, 32, 32)}),
    "resmlp_12_224": (64, _MIXER),
    "resnest14d": (64, {"channels": (32, 32, 32, 32)}),
    "resnetv2_50x1_bit": (64, {"channels": (128, 128, 128, 128)}),
    "sequencer2d_s": (56, {"layers": (1, 1, 1, 1)}),
    "skresnet18": (64, _LAYERS | {"channels": (32, 32, 64, 64)}),
    "starnet_s050": (64, {}),
    "swin_tiny_patch4_window7_224": (56, {"img_size": 56, "depths": (2, 1), "embed_dim": 32, "num_heads": (1, 2)}),
    "tnt_s_patch16_224": (64, _FLAT),
    "twins_svt_small": (56, {"depths": (2, 1), "embed_dims": (32, 64), "num_heads": (1, 2)}),
    "visformer_tiny": (64, {"img_size": 64, "depth": (1, 1, 1)}),
    "vit_relpos_small_patch16_224": (64, _NARROW),
    "vit_tiny_patch16_224": (64, _FLAT),
    "xcit_nano_12_p16_224": (64, _FLAT),
}


def build(name: str) -> Specimen:
    import timm

    side, options = FAMILIES[name]
    draw = images(3, side, side)
    return Specimen(pruned(timm.create_model(name, num_classes=16, **options), draw(FIRST)), (draw,))
