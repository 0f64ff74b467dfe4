"""The values that each operand of a kernel may hold, for making test data."""

from typing import NamedTuple

import torch

from compiler.graph import Node
from compiler.spec import KernelSpec

_NEEDS_POSITIVE = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal")
_DIVIDES = ("div", "floor_divide", "remainder", "fmod")


class Domain(NamedTuple):
    """Integers lie in `range(low, high)`. Floats lie between the two if `low` is positive, else spread by `high`."""

    low: float
    high: float


def domains_of(spec: KernelSpec) -> dict[Node, Domain]:
    demands: dict[Node, Domain] = {}
    for node in reversed(spec.graph.nodes):
        own = _demands(node, spec)
        for operand in node.operands:
            # What is asked of a result is asked of the operands that it is made from.
            alike = (
                operand.is_tensor and node.is_tensor and operand.dtype.is_floating_point == node.dtype.is_floating_point
            )
            inherited = demands.get(node) if alike else None
            found = [domain for domain in (demands.get(operand), own.get(operand, inherited)) if domain]
            if found:
                demands[operand] = Domain(max(domain.low for domain in found), min(domain.high for domain in found))
    return {node: _valid(demands.get(node), node.dtype) for node in spec.graph.inputs}


def _valid(domain: Domain | None, dtype: torch.dtype) -> Domain:
    if dtype == torch.bool:
        return Domain(0, 2)
    if dtype.is_floating_point:
        return Domain(domain.low, max(domain.high, 2 * domain.low)) if domain else Domain(0, 1)
    return (
        Domain(0, 4)
        if not domain
        else Domain(min(domain.low, domain.high - 1), min(domain.high, torch.iinfo(dtype).max))
    )


def _demands(node: Node, spec: KernelSpec) -> dict[Node, Domain]:
    name, args = node.op.removeprefix("aten.").split(".")[0], node.args
    positive = Domain(1, 3)
    if name == "embedding":
        return {args["indices"]: Domain(0, args["weight"].shape[0])}
    if name in ("gather", "index_select"):
        return {args["index"]: Domain(0, node.source.shape[args["dim"]])}
    if name == "index":
        return {
            index: Domain(0, size) for index, size in zip(args["indices"], node.source.shape, strict=False) if index
        }
    if name == "normalize" and args["variance"].op == "input":
        return {args["variance"]: positive}
    if name in _NEEDS_POSITIVE and node.source.op == "input":
        return {node.source: positive}
    if name in _DIVIDES and isinstance(args["other"], Node) and args["other"].op == "input":
        return {args["other"]: positive}
    if node in spec.anchors and spec.kind in ("matmul", "convolution"):
        return {node.operands[-1]: Domain(0, spec.sizes["k"] ** -0.5)}  # Keeps sums near 1, as trained weights do.
    return {}
