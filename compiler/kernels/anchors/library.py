"""Candidates that call torch: cuBLAS or cuDNN with a generated epilogue, and the whole subgraph in ATen."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch

from compiler.fusion.spec import KernelSpec, operand_node
from compiler.ir.graph import Graph, Node, TensorType
from compiler.ir.layout import ALIGNMENT, channels_last, dense_strides, memory_order, same_layout
from compiler.kernels.anchors.pointwise import Flat, Tiled
from compiler.kernels.anchors.row_blocks import row_blocks
from compiler.kernels.anchors.variant import LAUNCH_US, MEMORY_BYTES_PER_US, Knobs, Variant
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.lowering.ops.table import ATTENTION, kind_of
from compiler.passes.builder import without_dead_nodes

_LIBRARY_FLOPS_PER_US = {"matmul": 660e6, "convolution": 520e6, "attention": 480e6}
_LIBRARY_START_US = {"matmul": 3.0, "convolution": 5.0, "attention": 6.0}


def _library_us(spec: KernelSpec) -> float:
    slowdown = 1 if spec.anchors[-1].dtype.itemsize == 2 else 2.5 if spec.tf32 else 12
    is_aligned = spec.sizes["k"] % 8 == 0 and (spec.kind == "attention" or spec.sizes["n"] % 8 == 0)
    arithmetic = spec.flops * slowdown / _LIBRARY_FLOPS_PER_US[spec.kind]
    return _LIBRARY_START_US[spec.kind] + max(arithmetic, spec.nbytes / MEMORY_BYTES_PER_US) * (1 if is_aligned else 3)


class Library(Variant):
    name = "library"

    @cached_property
    def gemms(self) -> Graph:
        """The anchors alone, with the kernel's own inputs."""
        return without_dead_nodes(replace(self.spec.graph, outputs=list(self.spec.anchors)))

    @cached_property
    def result_type(self) -> TensorType:
        """How the library lays its result out."""
        anchor = self.spec.anchors[0]
        image = anchor.source.type
        is_last = self.spec.kind == "convolution" and len(image.shape) > 3 and image.strides[1] == 1
        return replace(anchor.type, strides=(channels_last if is_last else dense_strides)(anchor.shape))

    @cached_property
    def epilogue(self) -> KernelSpec | None:
        """A pointwise kernel that reads this one's inputs and then the GEMMs' results. None if none is needed."""
        spec, result = self.spec, self.result_type
        is_bare = spec.graph.outputs == list(spec.anchors)
        if (is_bare and same_layout(result.shape, result.strides, spec.outputs[0].strides)) or row_blocks(spec):
            return None
        gemms = {anchor: operand_node(result, ALIGNMENT) for anchor in spec.anchors}
        copies: dict[Node, Node] = {node: node for node in spec.graph.inputs} | gemms
        for node in spec.graph.nodes:
            if node not in gemms:
                copies[node] = node.with_operands(copies.__getitem__)
        nodes = [copies[node] for node in spec.graph.nodes if node not in gemms]
        graph = Graph([*spec.graph.inputs, *gemms.values()], nodes, [copies[node] for node in spec.graph.outputs])
        order = tuple(memory_order(result.strides))
        return KernelSpec("pointwise", graph, tuple(gemms.values()), spec.outputs, order)

    def space(self) -> Space:
        return {}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        traffic = 2 * self.result_type.nbytes * len(self.spec.anchors) / MEMORY_BYTES_PER_US
        cost = _library_us(self.spec) + (LAUNCH_US + traffic if self.epilogue else 0)
        # Without tensor cores, a plain loop sums less accurately than the library does.
        is_exact = self.result_type.dtype == torch.float32 and not self.spec.tf32
        yield cost * (0.5 if is_exact else 1), {}

    def write(self, knobs: Knobs) -> list[KernelSource]:
        if self.epilogue is None:
            return []
        variants = [variant for kind in (Flat, Tiled) if (variant := kind(self.epilogue, self.device)).space()]
        options = [(cost, variant, knobs) for variant in variants for cost, knobs in variant.proposals()]
        _, variant, knobs = min((row for row in options if not row[1].objection(row[2])), key=lambda row: row[0])
        return variant.write(knobs)


class Aten(Variant):
    name = "aten"

    def space(self) -> Space:
        return {}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        ops = [node for node in self.spec.graph.nodes if kind_of(node) != "view"]
        if self.spec.kind == "attention" and self.spec.anchors[0].op == ATTENTION:
            yield _library_us(self.spec) + (len(ops) - 1) * (2 * LAUNCH_US + self.memory_us), {}
        else:
            yield 1e9, {}  # The last resort.

    def write(self, knobs: Knobs) -> list[KernelSource]:
        return []
