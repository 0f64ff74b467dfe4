"""torchvision's families: each builder's name, one input's shape, and the builder's options."""

from __future__ import annotations

from typing import Any

from benchmarks.zoo.pruning import pruned
from benchmarks.zoo.specimen import FIRST, Specimen, images

_IMAGE, _CLIP = (3, 64, 64), (3, 2, 16, 16)
_SEGMENTER = {"weights_backbone": None}

FAMILIES: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "alexnet": (_IMAGE, {}),
    "convnext_tiny": (_IMAGE, {}),
    "efficientnet_b0": (_IMAGE, {}),
    "lraspp_mobilenet_v3_large": (_IMAGE, _SEGMENTER),
    "googlenet": (_IMAGE, {"aux_logits": False, "init_weights": False}),
    "mnasnet0_5": (_IMAGE, {}),
    "mobilenet_v2": (_IMAGE, {"width_mult": 0.5}),
    "mobilenet_v3_small": (_IMAGE, {}),
    "r3d_18": (_CLIP, {}),
    "regnet_y_400mf": (_IMAGE, {}),
    "resnet18": (_IMAGE, {}),
    "resnext50_32x4d": (_IMAGE, {}),
    "shufflenet_v2_x0_5": (_IMAGE, {}),
    "squeezenet1_1": (_IMAGE, {}),
    "swin_t": (_IMAGE, {}),
    "vit_b_32": (_IMAGE, {"image_size": 64}),
}


def build(name: str) -> Specimen:
    import torchvision

    shape, options = FAMILIES[name]
    draw = images(*shape)
    return Specimen(pruned(torchvision.models.get_model(name, num_classes=16, **options), draw(FIRST)), (draw,))
