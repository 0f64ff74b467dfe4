"""Each op's rule for padding."""

from __future__ import annotations

import torch

from compiler.ir.aten import OWN_OPS, overload
from compiler.ir.graph import Node
from compiler.padding.backward import BACKWARD_RULES
from compiler.padding.batched import BATCHED_RULES
from compiler.padding.draws import DRAW_RULES
from compiler.padding.lookups import LOOKUP_RULES
from compiler.padding.losses import LOSS_RULES
from compiler.padding.norms import NORM_RULES
from compiler.padding.orders import ORDER_RULES
from compiler.padding.padder import Rule
from compiler.padding.pointwise import POINTWISE_RULES, pointwise
from compiler.padding.products import PRODUCT_RULES
from compiler.padding.reductions import REDUCTION_RULES
from compiler.padding.reshapes import RESHAPE_RULES
from compiler.padding.resizing import RESIZING_RULES
from compiler.padding.scatters import SCATTER_RULES
from compiler.padding.shifts import SHIFT_RULES
from compiler.padding.slices import SLICE_RULES
from compiler.padding.strided import STRIDED_RULES
from compiler.padding.windows import WINDOW_RULES

RULES: dict[str, Rule] = {
    **BACKWARD_RULES,
    **POINTWISE_RULES,
    **RESHAPE_RULES,
    **SLICE_RULES,
    **LOOKUP_RULES,
    **REDUCTION_RULES,
    **PRODUCT_RULES,
    **NORM_RULES,
    **ORDER_RULES,
    **WINDOW_RULES,
    **RESIZING_RULES,
    **SHIFT_RULES,
    **STRIDED_RULES,
    **SCATTER_RULES,
    **LOSS_RULES,
    **DRAW_RULES,
    **BATCHED_RULES,
}


def rule_for(node: Node) -> Rule | None:
    is_pointwise = node.op not in OWN_OPS and node.is_tensor and torch.Tag.pointwise in overload(node.op).tags
    return RULES.get(node.op, pointwise if is_pointwise else None)
