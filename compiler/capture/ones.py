"""Tells whether one trace can stand both for a size of 1 and for larger ones.

A size-oblivious trace does not ask whether a size is 1, and so puts no guard on it. That spares a trace for each set of
sizes that may be 1, but is wrong where the model can tell the difference.
"""

from __future__ import annotations

from torch import Tensor, fx

from compiler.capture.fx_graphs import example_value
from compiler.support.torch_private import version_of

LAYOUT_QUERIES = ("is_contiguous", "stride", "dim_order", "is_set_to", "data_ptr", "storage_offset")
"""Methods whose answer Python may branch on."""
_MAY_COPY = ("reshape", "reshape_as", "flatten", "ravel", "contiguous", "to", "einsum", "rearrange")


def minds_ones(graph: fx.GraphModule) -> bool:
    """If it squeezes a size that varies, or writes to what a size of 1 can turn from a copy into a view."""
    shared, written = set[object](), set[object]()
    for node in graph.graph.nodes:
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        operands = [each for each in map(example_value, node.all_input_nodes) if isinstance(each, Tensor)]
        if node.op not in ("call_method", "call_function") or not operands:
            continue
        name, source, result = name.partition(".")[0], operands[0], example_value(node)
        if name.startswith("squeeze") and _squeezes_varying(node, source):
            return True
        if name in _MAY_COPY and isinstance(result, Tensor) and result.dtype == source.dtype:
            memory = {source.untyped_storage(), result.untyped_storage()}
            shared |= memory if len(memory) > 1 else set()
        written |= {each.untyped_storage() for each in operands if each.is_inference() or version_of(each)}
    return not shared.isdisjoint(written)


def _squeezes_varying(node: fx.Node, source: Tensor) -> bool:
    named = [*node.args[1:], *(value for key, value in node.kwargs.items() if key != "input")]
    dims = [dim for each in named for dim in (each if isinstance(each, list | tuple) else [each])]
    if not (dims and source.dim() and all(type(dim) is int for dim in dims)):
        dims = list(range(source.dim()))
    return any(type(source.shape[dim]) is not int for dim in dims)  # type: ignore[index]
