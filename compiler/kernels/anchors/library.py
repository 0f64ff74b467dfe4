"""Candidates that call torch: cuBLAS or cuDNN with a generated epilogue, and the whole subgraph in ATen."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from compiler.fusion.spec import KernelSpec, operand_node
from compiler.ir.attention_op import SHORT_SEQUENCE
from compiler.ir.graph import Graph, Node, TensorType
from compiler.ir.layout import ALIGNMENT, channels_last, dense_strides, memory_order, same_layout
from compiler.ir.narrow_ops import has_library_kernel
from compiler.kernels.anchors.gemm_problem import is_large_gemm
from compiler.kernels.anchors.pointwise import Flat, Tiled
from compiler.kernels.anchors.row_blocks import row_blocks
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.lowering.ops.gradients import GRADIENT_KINDS
from compiler.lowering.ops.table import ATTENTION, kind_of
from compiler.passes.builder import without_dead_nodes

_LIBRARY_FLOPS_PER_US = {"matmul": 660e6, "convolution": 520e6, "grouped": 520e6, "attention": 480e6}
_LIBRARY_START_US = {"matmul": 3.0, "convolution": 5.0, "grouped": 8.0, "attention": 6.0}
_LARGE_GEMM_FLOPS_PER_US = 740e6
_FLOAT32_FLOPS_PER_US = 50e6
_GROUPED_SLOWDOWN = 4  # cuDNN has fast kernels for few shapes of groups. On a long filter it is far slower still.


def _arithmetic_us(variant: Variant) -> float:
    spec, speed = variant.spec, variant.device.speed
    rate = _LARGE_GEMM_FLOPS_PER_US if is_large_gemm(spec) else _LIBRARY_FLOPS_PER_US[spec.kind]
    if spec.multiplies_codes:
        is_fused = has_library_kernel(spec.anchors[0].operands[-1].dtype, spec.anchors[0].dtype)
        rate *= speed.tensor_cores * (1.5 if is_fused else 0.1)
    elif spec.anchors[-1].dtype.itemsize == 2:
        rate *= speed.tensor_cores
    elif spec.tf32 and variant.device.has_tensor_cores:
        rate *= speed.tensor_cores / 2.5
    else:
        rate *= speed.float32 * _FLOAT32_FLOPS_PER_US / _LIBRARY_FLOPS_PER_US["matmul"]
    if spec.kind == "convolution" and spec.sizes["n"] > 1:
        # Its tiles are at least 64 channels wide.
        rate /= _GROUPED_SLOWDOWN if spec.anchors[0].args["groups"] > 1 else min(2, max(1, 64 / spec.sizes["n"]))
    if spec.kind == "attention" and spec.sizes["n"] > SHORT_SEQUENCE:
        args = spec.anchors[-1].args
        rate /= 0.55 if args["is_causal"] else 1.9 if args["mask"] else 1
        rate /= 4 if spec.sizes["k"] > 256 and spec.anchors[-1].dtype.itemsize == 2 else 1  # Too wide for cuDNN.
    return spec.flops / (rate * variant.scale)


def _library_us(variant: Variant) -> float:
    spec = variant.spec
    is_aligned = spec.sizes["k"] % 8 == 0 and (spec.kind == "attention" or spec.sizes["n"] % 8 == 0)
    busy = max(_arithmetic_us(variant), variant.memory_us) * (1 if is_aligned else 3)
    # torch makes a 1-D convolution's operands channels-first, and cuDNN transposes them back.
    is_copied = spec.kind == "convolution" and len(spec.anchors[0].shape) == 3
    return _LIBRARY_START_US[spec.kind] + busy + (2 * (LAUNCH_US + variant.memory_us) if is_copied else 0)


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

    def space(self) -> Space | None:
        return {}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        traffic = 2 * self.result_type.nbytes * len(self.spec.anchors) / self.bytes_per_us
        widening = 8 * self.memory_us if self.spec.widens_weights else 0  # In ATen, op by op.
        yield _library_us(self) + widening + (LAUNCH_US + traffic if self.epilogue else 0), {}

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
            yield _library_us(self) + (len(ops) - 1) * (2 * LAUNCH_US + self.memory_us), {}
        elif self.spec.kind in GRADIENT_KINDS:
            yield 0.0, {}  # Ours must win a race first.
        else:
            yield 1e9, {}  # The last resort.

    def write(self, knobs: Knobs) -> list[KernelSource]:
        return []
