"""The candidates for a kernel, as pure functions of its spec and a device's description."""

from __future__ import annotations

import itertools
from functools import lru_cache

from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.kernels.anchors.attention import Flash, FlashTf32x3, FlashTma
from compiler.kernels.anchors.bags import Bags
from compiler.kernels.anchors.filter_gradient import FilterGradient
from compiler.kernels.anchors.flash_backward import FlashBackward
from compiler.kernels.anchors.flash_split import FlashSplit, FlashSplitTf32x3
from compiler.kernels.anchors.gemv import Gemv
from compiler.kernels.anchors.gemv_int4 import GemvInt4
from compiler.kernels.anchors.grouped import GroupedLibrary, GroupedPointers
from compiler.kernels.anchors.library import Aten, Library
from compiler.kernels.anchors.patches import Patches
from compiler.kernels.anchors.pointers import Pointers
from compiler.kernels.anchors.pointwise import Flat, Tiled
from compiler.kernels.anchors.reduction import Rows
from compiler.kernels.anchors.resampling import Planes, Stacks
from compiler.kernels.anchors.scatter import Updates
from compiler.kernels.anchors.strips import Strips
from compiler.kernels.anchors.tf32x3 import DescriptorsTf32x3, PointersTf32x3
from compiler.kernels.anchors.tma import Descriptors
from compiler.kernels.anchors.variant import Variant
from compiler.kernels.candidate import Candidate, Space
from compiler.kernels.source import KernelSource
from compiler.lowering.value import FLOAT8
from compiler.support.pacing import give_way

VARIANTS: dict[str, tuple[type[Variant], ...]] = {
    "pointwise": (Flat, Tiled, Planes, Stacks, Strips),
    "reduction": (Rows,),
    "matmul": (Pointers, Descriptors, PointersTf32x3, DescriptorsTf32x3, Gemv, GemvInt4, Library),
    "gemv": (Gemv, GemvInt4),
    "convolution": (Pointers, Descriptors, Patches, PointersTf32x3, DescriptorsTf32x3, Library),
    "grouped": (GroupedPointers, GroupedLibrary),
    "attention": (Flash, FlashTma, FlashTf32x3, FlashSplit, FlashSplitTf32x3),
    "attention_backward": (FlashBackward,),
    "filter_gradient": (FilterGradient,),
    "bags": (Bags,),
    "scatter": (Updates,),
    "aten": (),
}
_MOST_SUGGESTIONS = 32


@lru_cache(maxsize=1024)
def _variants(spec: KernelSpec, device: Device) -> dict[str, tuple[Variant, Space]]:
    has_float8 = any(node.is_tensor and node.dtype == FLOAT8 for node in (*spec.graph.inputs, *spec.graph.nodes))
    kinds = VARIANTS[spec.kind] if device.is_gpu and (device.capability >= 89 or not has_float8) else ()
    made = [*(kind(spec, device) for kind in kinds), Aten(spec, device)]
    return {variant.name: (variant, space) for variant in made if (space := variant.space()) is not None}


def variant_of(spec: KernelSpec, candidate: Candidate, device: Device) -> Variant:
    return _variants(spec, device)[candidate.variant][0]


def spaces(spec: KernelSpec, device: Device) -> dict[str, Space]:
    return {name: space for name, (_, space) in _variants(spec, device).items()}


@lru_cache(maxsize=1024)
def suggestions(spec: KernelSpec, device: Device) -> tuple[Candidate, ...]:
    """Feasible candidates, the most promising first. The first is the default."""
    ranked = []
    for variant, _ in _variants(spec, device).values():
        give_way()
        proposals = sorted(variant.proposals(), key=lambda proposal: proposal[0])
        feasible = ((cost, knobs) for cost, knobs in proposals if not variant.objection(knobs))
        for place, (cost, knobs) in enumerate(itertools.islice(feasible, _MOST_SUGGESTIONS)):
            # Each further candidate of a variant is penalised, so that all variants are tried early.
            ranked.append((cost * 1.03**place, Candidate.of(variant.name, **knobs)))
    candidates = list(dict.fromkeys(candidate for _, candidate in sorted(ranked)))
    # Those without knobs call torch, and are always on offer.
    return tuple(each for place, each in enumerate(candidates) if place < _MOST_SUGGESTIONS or not each.settings)


def objection(spec: KernelSpec, candidate: Candidate, device: Device) -> str | None:
    """Why a candidate, which may come from an untrusted file, cannot run this kernel on this device."""
    if candidate.variant not in _variants(spec, device):
        return "this kernel has no such variant on this device"
    (variant, space), knobs = _variants(spec, device)[candidate.variant], candidate.knobs
    if knobs.keys() != space.keys():
        return f"its knobs must be: {', '.join(space) or 'none'}"
    for name, values in space.items():
        if type(knobs[name]) is not int or knobs[name] not in values:
            return f"{name} must be one of {', '.join(map(str, values))}"
    return variant.objection(knobs)


@lru_cache(maxsize=2048)
def sources(spec: KernelSpec, candidate: Candidate, device: Device) -> tuple[KernelSource, ...]:
    """What must be built for a candidate that has no objection."""
    give_way()
    return tuple(variant_of(spec, candidate, device).write(candidate.knobs))
