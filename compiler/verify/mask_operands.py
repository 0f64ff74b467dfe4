"""Makes an attention kernel's made-up mask and tile order agree, since the reference reads only the mask."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from compiler.ir.attention_op import EMPTY, FULL, MASK_TILE, MIXED
from compiler.ir.graph import Node
from compiler.lowering.ops.table import ATTENTION


def match_tile_order(attention: Node, operands: Mapping[Node, Tensor]) -> None:
    """Hides about half of the keys, in place. A mask that the kernel computes stays as it is, with every tile mixed."""
    order = operands[attention.args["tile_order"]]
    mask = operands.get(attention.args["mask"]) if attention.op == ATTENTION else None
    count = order.shape[-1]
    kinds = torch.full((count,), MIXED, device=order.device)
    if mask is not None:
        middle = count // 2
        kinds[:middle], kinds[middle + 1 :] = FULL, EMPTY
        mask[..., : middle * MASK_TILE].fill_(True if mask.dtype == torch.bool else 0)
        mask[..., (middle + 1) * MASK_TILE :].fill_(False if mask.dtype == torch.bool else -math.inf)
    order.copy_(kinds * count + torch.arange(count, device=order.device))
