"""Runs nodes and graphs in ATen: the reference that kernels are checked against, and their fallback."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from compiler.ir import attention_op, grouped_op, narrow_ops  # noqa: F401 (they register their ops)
from compiler.ir.graph import Graph, Node, map_operands
from compiler.ir.layout import conform
from compiler.ir.sort_ops import LEADERS, RANKS, leaders, ranks
from compiler.support.draws import draw_privately, draws_are_private, op_draws
from compiler.support.pacing import give_way
from compiler.support.torch_private import schema_of


def _normalize(
    x: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    given = [tensor for tensor in (mean, variance, weight, bias) if tensor is not None]
    per_channel = (*x.shape[1:2], *[1] * (x.dim() - 2))
    if all(tensor.shape == per_channel and tensor.dtype == mean.dtype for tensor in given):
        flat = [None if tensor is None else tensor.reshape(-1) for tensor in (mean, variance, weight, bias)]
        return F.batch_norm(x, flat[0], flat[1], flat[2], flat[3], eps=eps)
    scale = (variance + eps).rsqrt()
    result = (x - mean).mul_(scale if weight is None else scale * weight)
    return (result if bias is None else result.add_(bias)).to(x.dtype)


def _strided(
    source: torch.Tensor, shape: list[int], strides: list[int], offset: int, source_strides: list[int]
) -> torch.Tensor:
    base = conform(source, tuple(source_strides))
    return base.as_strided(shape, strides, int(base.storage_offset()) + offset)


def _embedding_bag(table: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor, mode: int, *rest: Any) -> Any:
    return torch.ops.aten._embedding_bag_forward_only(table, indices, offsets, False, mode, False, *rest)[0]


def _max_pool_backward(gradient: torch.Tensor, indices: torch.Tensor, size: list[int], *window: list[int]) -> Any:
    """Unlike ATen's, it needs no more of the pooled image than its size."""
    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32)).flatten(2)
    image = wide.new_zeros(*wide.shape[:2], size[0] * size[1]).scatter_add_(2, indices.flatten(2), wide)
    return image.unflatten(2, size).to(gradient.dtype)


_CONVOLUTIONS = ("aten.convolution.default", "aten.convolution_backward.default")
_EFFICIENT_BACKWARD = "aten._scaled_dot_product_efficient_attention_backward.default"
OWN_OPS: dict[str, Callable[..., Any]] = {
    "getitem": operator.getitem,
    "nbtune.cast": lambda source, dtype: source.to(dtype),
    # The same values in a layout that fusion must keep.
    "nbtune.restride": lambda source, strides: conform(source, tuple(strides)),
    # Marks where a backward pass starts to recompute values of its forward pass.
    "nbtune.recall": lambda source: source,
    "nbtune.strided": _strided,
    "nbtune.normalize": _normalize,
    LEADERS: leaders,
    RANKS: ranks,
    "nbtune.embedding_bag": _embedding_bag,
    "nbtune.max_pool2d_backward": _max_pool_backward,
    "nbtune.adaptive_max_pool2d": F.adaptive_max_pool2d,
    "nbtune.depthwise_convolution": torch.ops.aten.convolution.default,
}
"""Ops that only our graphs hold, each with its reference in torch. Arguments are passed in order."""


@functools.cache
def overload(op: str) -> Any:
    namespace, name, variant = op.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), variant)


@functools.cache
def parameters(op: str) -> list[Any]:
    return list(schema_of(overload(op)).arguments)


def is_random(node: Node) -> bool:
    return node.op not in OWN_OPS and torch.Tag.nondeterministic_seeded in overload(node.op).tags


def draws(graph: Graph) -> bool:
    """Whether running it uses random numbers."""
    return any(node.op not in OWN_OPS and op_draws(overload(node.op), node.args) for node in graph.nodes)


def is_view(node: Node) -> bool:
    return node.op not in OWN_OPS and bool(overload(node.op).is_view)


def call(op: str, args: dict[str, Any]) -> Any:
    if op in OWN_OPS:
        return OWN_OPS[op](*args.values())
    if op in ("aten.view.default", "aten._unsafe_view.default", "aten._reshape_alias.default"):
        return args["self"].reshape(args["size"])  # A real tensor may have other strides than the traced one.
    if op == "aten.native_group_norm.default":  # It needs the copy that eager makes, and older tracers leave out.
        args = args | {"input": args["input"].contiguous()}
    if op == _EFFICIENT_BACKWARD and args["philox_seed"].is_cuda and not torch.cuda.is_current_stream_capturing():
        # A CUDA graph's forward pass leaves them on the GPU, and outside one they are read by the host.
        args = args | {name: args[name].cpu() for name in ("philox_seed", "philox_offset")}
    if op in _CONVOLUTIONS and _overhangs_on_cpu(args):
        wide = call(op, {name: arg.float() if torch.is_tensor(arg) else arg for name, arg in args.items()})
        return (
            wide.bfloat16() if torch.is_tensor(wide) else [None if each is None else each.bfloat16() for each in wide]
        )
    if draws_are_private() and op_draws(overload(op), args):
        return draw_privately(overload(op), args)
    positional = [args[parameter.name] for parameter in parameters(op) if not parameter.kwarg_only]
    keywords = {parameter.name: args[parameter.name] for parameter in parameters(op) if parameter.kwarg_only}
    return overload(op)(*positional, **keywords)


def _overhangs_on_cpu(args: dict[str, Any]) -> bool:
    """Where a bfloat16 filter is larger than its volume, oneDNN reads unwritten memory."""
    volume, weight = args["input"], args["weight"]
    if not (volume.dim() == 5 and volume.is_cpu and volume.dtype == torch.bfloat16):
        return False
    sides = zip(volume.shape[2:], weight.shape[2:], args["dilation"] * 3, strict=False)
    return any((taps - 1) * gap >= size for size, taps, gap in sides)


def run_graph(
    graph: Graph, inputs: Sequence[torch.Tensor], run: Callable[[str, dict[str, Any]], Any] = call
) -> list[torch.Tensor]:
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    last_user = {operand: node for node in graph.nodes for operand in node.operands}
    kept = set(graph.outputs)
    for node in graph.nodes:
        give_way()
        values[node] = run(node.op, map_operands(node.args, values.__getitem__))
        for operand in node.operands:
            if last_user[operand] is node and operand not in kept:
                values.pop(operand, None)
    return [values[output] for output in graph.outputs]
