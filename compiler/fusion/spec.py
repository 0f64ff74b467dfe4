"""One kernel as plain data. Its source, its candidates and its reference all follow from this."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from compiler.ir.graph import Graph, Node, TensorType
from compiler.ir.layout import size_along
from compiler.ir.narrow_ops import SCALED_MM
from compiler.ir.serialization import (
    digest,
    dtype_name,
    graph_from_json,
    graph_to_json,
    numbering,
    type_from_json,
    type_to_json,
)
from compiler.lowering.ops.scatters import update_shape
from compiler.lowering.ops.table import kind_of, row_dims
from compiler.lowering.ops.transposed import transposed_sizes

TEMPLATE_VERSION = 1
"""Raise it when a change to an anchor makes stored timings stale."""


@dataclass(frozen=True, eq=False)
class KernelSpec:
    kind: str
    """The anchor, such as pointwise, reduction, matmul or attention. Or aten, for any other op."""
    graph: Graph
    """What the kernel computes. Each input says how its operand lies in memory, and how it is aligned."""
    anchors: tuple[Node, ...]
    """The nodes that the kernel's own loop computes. The nodes that depend on them are its epilogue."""
    outputs: tuple[TensorType, ...]
    order: tuple[int, ...] = ()
    """The dimensions of the space that the kernel walks, from outermost to innermost in memory."""
    tf32: bool = False
    has_settled_weights: bool = False
    """Whether no kernel that may still be running writes its GEMMs' right operands. It is not in the signature."""

    version = TEMPLATE_VERSION

    @cached_property
    def signature(self) -> str:
        """Equal for kernels that can share their tuning. Stored files are keyed by it."""
        return f"{self.kind}-{digest(self.to_json(with_devices=False), 12)}"

    @cached_property
    def family(self) -> str:
        """Equal for kernels that do the same, whatever their sizes and layouts."""
        return f"{self.kind}-{digest([self.dtype, self.tf32, self.op_names], 8)}"

    @cached_property
    def base(self) -> int | None:
        """For a scatter: which input its output must hold before the kernel runs. They may be one tensor."""
        return self.graph.inputs.index(self.anchors[0].source) if self.kind == "scatter" else None

    @cached_property
    def widens_weights(self) -> bool:
        """Whether a GEMM's right operand is computed as it is loaded."""
        return self.kind in ("matmul", "gemv") and any(each.operands[-1].op != "input" for each in self.anchors)

    @cached_property
    def multiplies_codes(self) -> bool:
        """Whether both operands of its GEMMs are narrow."""
        return self.kind == "matmul" and self.anchors[0].op == SCALED_MM

    @property
    def op_names(self) -> list[str]:
        nodes = [node for node in self.graph.nodes if kind_of(node) != "view" and node.op != "getitem"]
        return [node.op.split(".")[1].strip("_") for node in nodes] or ["copy"]

    @property
    def label(self) -> str:
        return " + ".join(dict.fromkeys(self.op_names))

    @property
    def dtype(self) -> str:
        return dtype_name(self.outputs[0].dtype) if self.outputs else "none"

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The problem's size in a few numbers."""
        if self.kind == "aten":
            return {"elements": sum(output.numel for output in self.outputs)}
        first, last = self.anchors[0], self.anchors[-1]
        if self.kind == "matmul":
            m, n = first.shape[-2:]
            return {"batch": math.prod(first.shape[:-2]), "m": m, "n": n, "k": first.operands[-1].shape[-2]}
        if self.kind == "gemv":
            n = sum(anchor.shape[1] for anchor in self.anchors)
            return {"batch": 1, "m": 1, "n": n, "k": first.operands[-1].shape[0]}
        if self.kind == "convolution" and first.args["transposed"]:
            return transposed_sizes(first)
        if self.kind == "convolution":
            groups, (channels, *window) = first.args["groups"], first.args["weight"].shape
            return {"batch": groups, "m": first.type.numel // channels, "n": channels // groups, "k": math.prod(window)}
        if self.kind == "grouped":
            groups, k, n = first.args["mat2"].shape
            return {"batch": 1, "m": first.shape[0], "n": n, "k": k, "groups": groups}
        if self.kind == "attention":
            keys = first.args["key"].shape[-2] if first is last else first.shape[-1]
            batch, (queries, width) = math.prod(last.shape[:-2]), last.shape[-2:]
            return {"batch": batch, "m": queries, "n": keys, "k": first.source.shape[-1], "width": width}
        if self.kind == "attention_backward":
            *heads, m, k = first.args["query"].shape
            n, width = first.args["value"].shape[-2:]
            return {"batch": math.prod(heads), "m": m, "n": n, "k": k, "width": width}
        if self.kind == "filter_gradient":
            channels, *window = first.args["weight"].shape
            return {"batch": channels, "m": math.prod(window), "n": 1, "k": first.source.type.numel // channels}
        if self.kind == "reduction":
            length = size_along(last.source.shape, row_dims(last))
            return {"rows": last.source.type.numel // length, "length": length}
        return {"elements": math.prod(update_shape(first) if self.kind == "scatter" else first.shape)}

    @property
    def flops(self) -> int:
        """The FLOPs of its GEMMs."""
        if "k" not in self.sizes:
            return 0
        sizes = self.sizes
        gemms = 1 if self.kind == "gemv" else len(self.anchors)
        depth = sizes["k"] + sizes["width"] if self.kind == "attention" else sizes["k"] * gemms
        depth = 3 * sizes["k"] + 2 * sizes["width"] if self.kind == "attention_backward" else depth
        return 2 * sizes["batch"] * sizes["m"] * sizes["n"] * depth

    @cached_property
    def nbytes(self) -> int:
        """A lower bound on its memory traffic."""
        largest = max((node.type.numel for node in self.graph.nodes if node.is_tensor), default=0)
        gathers = self.kind in ("pointwise", "reduction") and any(kind_of(node) == "map" for node in self.graph.nodes)
        tensors = [*(node.type for node in self.graph.inputs), *self.outputs]
        if self.base is not None:
            largest, gathers = self.sizes["elements"], True
            del tensors[self.base]
        counts = [min(tensor.numel, tensor.extent, largest if gathers else tensor.numel) for tensor in tensors]
        return sum(count * tensor.dtype.itemsize for count, tensor in zip(counts, tensors, strict=True))

    @cached_property
    def index_type(self) -> torch.dtype:
        tensors = [*(node.type for node in (*self.graph.inputs, *self.graph.nodes) if node.is_tensor), *self.outputs]
        largest = max(max(tensor.numel, tensor.extent) for tensor in tensors)
        largest = largest if self.base is None else max(largest, self.sizes["elements"])
        # The margin is for the part of the last tile that lies past the end.
        return torch.int64 if largest > 2**31 - 2**24 else torch.int32

    def to_json(self, with_devices: bool = True) -> dict[str, Any]:
        numbers = numbering(self.graph)
        return {
            "kind": self.kind,
            "graph": graph_to_json(self.graph, with_devices),
            "anchors": [numbers[anchor] for anchor in self.anchors],
            "outputs": [type_to_json(output, with_devices) for output in self.outputs],
            "order": list(self.order),
            "tf32": self.tf32,
        } | ({"has_settled_weights": True} if self.has_settled_weights and with_devices else {})

    @staticmethod
    def from_json(data: dict[str, Any]) -> KernelSpec:
        graph = graph_from_json(data["graph"])
        nodes = list(numbering(graph))
        anchors = tuple(nodes[number] for number in data["anchors"])
        outputs = tuple(type_from_json(output) for output in data["outputs"])
        flags = data["tf32"], "has_settled_weights" in data
        return KernelSpec(data["kind"], graph, anchors, outputs, tuple(data["order"]), *flags)


def operand_node(tensor: TensorType, alignment: int) -> Node:
    """An input of a kernel's graph, whose first element lies on a multiple of `alignment` bytes."""
    return Node("input", {"alignment": alignment}, tensor)
