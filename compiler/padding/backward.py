"""The ops that only a backward pass has. The rest of it is padded by the same rules as a forward pass."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from compiler.ir.graph import Node
from compiler.padding.backward_attention import ATTENTION_RULES
from compiler.padding.backward_lookups import LOOKUP_RULES
from compiler.padding.backward_norms import NORM_RULES
from compiler.padding.backward_windows import WINDOW_RULES
from compiler.padding.dims import Padded
from compiler.padding.padder import Padder, Rule, changed, each, size_of
from compiler.padding.pointwise import pointwise

_MEAN, _SUM = 1, 2


def _elementwise_loss(padder: Padder, node: Node, args: Any) -> Padded:
    if args.reduction != _MEAN:
        return pointwise(padder, node, args)
    share = padder.compute("div", padder.build.widen(args.grad_output.node), size_of(node.shape))
    gradient = replace(args.grad_output, node=padder.build.cast(share, node.dtype))
    return pointwise(padder, node, changed(args, {"grad_output": gradient, "reduction": _SUM}))


def _nll_loss2d(padder: Padder, node: Node, args: Any) -> Padded:
    """A mean's divisor comes from the forward pass."""
    gradient, x, weight = (each and padder.compact(each) for each in (args.grad_output, args.self, args.weight))
    target = padder.masked(padder.compact(args.target), args.ignore_index)
    return padder.same(node, args, grad_output=gradient, self=x, target=target, weight=weight)


BACKWARD_RULES: dict[str, Rule] = {
    **ATTENTION_RULES,
    **NORM_RULES,
    **WINDOW_RULES,
    **LOOKUP_RULES,
    **each("binary_cross_entropy_backward soft_margin_loss_backward", _elementwise_loss),
    **each("nll_loss2d_backward", _nll_loss2d),
    **each("hardshrink_backward logit_backward", pointwise),
}
