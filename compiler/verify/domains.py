"""Makes up operands for a kernel: values on which it does real work, with every index in range."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiler.fusion.spec import KernelSpec
from compiler.ir.aten import call
from compiler.ir.graph import Node, map_operands
from compiler.ir.layout import ALIGNMENT
from compiler.ir.narrow_ops import NARROW, SCALED_MM, UNPACK_INT4
from compiler.lowering.ops.gradients import AttentionBackward
from compiler.lowering.ops.lookups import EMBEDDING_BAG, LOOKUPS, indices_of
from compiler.lowering.ops.scatters import SCATTER_ROWS, accumulates
from compiler.support.errors import KernelError
from compiler.verify.mask_operands import match_tile_order

_INDEXED = LOOKUPS.keys() | SCATTER_ROWS.keys()
_NEEDS_POSITIVE = ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal")
_DIVIDES = ("div", "floor_divide", "remainder", "fmod")


class Domain(NamedTuple):
    """Integers lie in `range(low, high)`. Floats lie between the two if `low` is positive, else spread by `high`."""

    low: float
    high: float
    in_order: bool = False
    """Integers count up, so that neighbours differ."""
    are_offsets: bool = False
    """Integers rise evenly over the whole range."""


def make_operands(spec: KernelSpec, generator: torch.Generator) -> list[Tensor]:
    """A kernel may compute with its integers before it looks them up, so narrower ones are tried until all fit."""
    domains = _domains_of(spec)
    operands = {node: _make_up(node, domain, generator) for node, domain in domains.items()}
    integers = [node for node in domains if not node.dtype.is_floating_point and node.dtype != torch.bool]
    attempts = zip(*(_narrower(domains[node], node.dtype) for node in integers), strict=True)
    while not _suits(spec, operands):
        if (attempt := next(attempts, None)) is None:
            raise KernelError("no valid indices could be made up for it")
        operands |= {node: _make_up(node, domain, generator) for node, domain in zip(integers, attempt, strict=True)}
    if spec.kind == "grouped":  # The ends of its groups must rise, and cover all rows.
        ends = operands[spec.anchors[0].args["offs"]]
        ends.copy_(torch.arange(1, len(ends) + 1) * spec.sizes["m"] // len(ends))
    if spec.kind == "attention" and "tile_order" in spec.anchors[-1].args:
        match_tile_order(spec.anchors[-1], operands)
    if spec.kind == "attention" and "last_key" in (args := spec.anchors[-1].args):  # The mask may let any through.
        operands[args["first_key"]].zero_()
        operands[args["last_key"]].fill_(spec.sizes["n"] - 1)
    if spec.kind == "attention_backward" and (mask := AttentionBackward.of(spec.anchors[0].args).mask) in operands:
        operands[mask][..., (mask.shape[-1] * 3 + 3) // 4 :] = -torch.inf  # As padding hides some keys.
    return list(operands.values())


def _narrower(domain: Domain, dtype: torch.dtype) -> Iterator[Domain]:
    quarter = int(domain.high) // 4
    yield domain._replace(in_order=True)
    yield Domain(quarter, 2 * quarter + 1)
    yield Domain(quarter, 2 * quarter + 1, in_order=True)
    for number in (0, 1, 2, -1 if dtype.is_signed else 3):
        yield Domain(number, number + 1)


def _make_up(node: Node, domain: Domain, generator: torch.Generator) -> Tensor:
    # The operand starts as far off alignment as it does in the model.
    lead = node.args["alignment"] % ALIGNMENT // node.dtype.itemsize
    is_float8 = node.dtype.is_floating_point and node.dtype.itemsize == 1  # Torch draws none.
    memory = torch.empty(
        lead + node.type.extent, dtype=torch.float16 if is_float8 else node.dtype, device=generator.device
    )
    if domain.in_order:
        memory.copy_(torch.arange(len(memory), device=memory.device) % int(domain.high - domain.low) + int(domain.low))
    elif domain.are_offsets:
        memory[lead:] = torch.arange(node.type.extent) * int(domain.high - 1) // max(node.type.extent - 1, 1)
    elif not node.dtype.is_floating_point:
        memory.random_(int(domain.low), int(domain.high), generator=generator)
    elif domain.low > 0:
        memory.uniform_(domain.low, domain.high, generator=generator)
    else:
        memory.normal_(0, domain.high, generator=generator)
    return memory.to(node.dtype).as_strided(node.shape, node.type.strides, lead)


def _suits(spec: KernelSpec, operands: dict[Node, Tensor]) -> bool:
    """Judged before each op runs: on a GPU, an index out of range would end the process."""
    values: dict[Node, Any] = dict(operands)

    def value(node: Node) -> Any:
        if node not in values:
            values[node] = call(node.op, map_operands(node.args, value))
        return values[node]

    for node in spec.graph.nodes:
        for indices, dim in indices_of(node) if node.op in _INDEXED else ():
            found, size = value(indices), node.source.shape[dim]
            wraps = isinstance(node.args.get("indices"), list)
            if int(found.min()) < (-size if wraps else 0) or int(found.max()) >= size:
                return False
        if node.op in SCATTER_ROWS and not accumulates(node):
            places = torch.tensor(0)
            for indices, dim in indices_of(node):
                places = places * node.shape[dim] + value(indices).long() % node.shape[dim]
            places, along = (places, node.args["dim"]) if _name(node) == "scatter" else (places.flatten(), 0)
            if not places.sort(along).values.diff(dim=along).all():
                return False  # Which of two writes to one place wins is not defined.
        if node.op == EMBEDDING_BAG:
            offsets, count = value(node.args["offsets"]), node.args["indices"].type.numel
            ends_right = offsets[-1] == count if node.args["include_last_offset"] else offsets[-1] <= count
            if offsets[0] or not ends_right or (offsets.diff() < 0).any():
                return False
        divisor = node.args.get("other") if _name(node) in _DIVIDES and not node.dtype.is_floating_point else None
        if isinstance(divisor, Node) and not value(divisor).all():
            return False
    return True


def _name(node: Node) -> str:
    return node.op.split(".")[:2][-1]


def _domains_of(spec: KernelSpec) -> dict[Node, Domain]:
    demands: dict[Node, Domain] = {}
    for node in reversed(spec.graph.nodes):
        own = _demands(node, spec)
        for operand in node.operands:
            # What is asked of a result is asked of the operands that it is made from.
            are_tensors = operand.is_tensor and node.is_tensor
            alike = are_tensors and operand.dtype.is_floating_point == node.dtype.is_floating_point
            inherited = demands.get(node) if alike else None
            found = [domain for domain in (demands.get(operand), own.get(operand, inherited)) if domain]
            if found:
                low, high = max(domain.low for domain in found), min(domain.high for domain in found)
                demands[operand] = Domain(low, high, are_offsets=any(domain.are_offsets for domain in found))
    return {node: _valid(demands.get(node), node.dtype) for node in spec.graph.inputs}


def _valid(domain: Domain | None, dtype: torch.dtype) -> Domain:
    if dtype == torch.bool:
        return Domain(0, 2)
    if dtype.is_floating_point:
        return Domain(domain.low, max(domain.high, 2 * domain.low)) if domain else Domain(0, 1)
    if domain is None:
        return Domain(0, 4)
    return domain._replace(low=min(domain.low, domain.high - 1), high=min(domain.high, torch.iinfo(dtype).max))


def _demands(node: Node, spec: KernelSpec) -> dict[Node, Domain]:
    name, args = _name(node), node.args
    positive = Domain(1, 3)
    if node.op == EMBEDDING_BAG:
        offsets = Domain(0, args["indices"].type.numel + 1, are_offsets=True)
        return {args["indices"]: Domain(0, node.source.shape[0]), args["offsets"]: offsets}
    if node.op in _INDEXED:
        return {indices: Domain(0, node.source.shape[dim]) for indices, dim in indices_of(node)}
    if name == "normalize" and args["variance"].op == "input":
        return {args["variance"]: positive}
    if name in _NEEDS_POSITIVE and node.source.op == "input":
        return {node.source: positive}
    if name in _DIVIDES and isinstance(args["other"], Node) and args["other"].op == "input":
        return {args["other"]: positive}
    if node.op == UNPACK_INT4:
        return {args["words"]: Domain(-(2**31), 2**31 - 1), args["scales"]: Domain(0.001, 0.004)}
    if node.op == NARROW:  # Codes must stay within their range.
        return {args["factors"]: Domain(0.5, 2)} if args["factors"].op == "input" else {}
    if node.op == SCALED_MM:
        codes = Domain(0, 2) if args["mat2"].dtype.is_floating_point else Domain(-3, 4)
        scales = Domain(least := 0.3 * spec.sizes["k"] ** -0.25, 2 * least)
        return dict.fromkeys(node.operands[-2:], codes) | dict.fromkeys(node.operands[-4:-2], scales)
    if node in spec.anchors and spec.kind in ("matmul", "gemv", "convolution"):
        return {node.operands[-1]: Domain(0, spec.sizes["k"] ** -0.5)}  # Keeps sums near 1, as trained weights do.
    return {}
