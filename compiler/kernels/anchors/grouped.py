"""Grouped GEMMs. Where each group's rows end is known only on the device, so each program looks its tile up."""

from __future__ import annotations

from functools import cached_property

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import next_power_of_two
from compiler.kernels.anchors.gemm import Side, Tile
from compiler.kernels.anchors.gemm_problem import Access, GemmProblem
from compiler.kernels.anchors.library import Library
from compiler.kernels.anchors.pointers import Pointers
from compiler.kernels.anchors.variant import Knobs
from compiler.kernels.candidate import Space
from compiler.kernels.writer import COLUMN, Writer
from compiler.lowering.index import Index, along
from compiler.lowering.ops.grouped import GROUPED_MM
from compiler.lowering.value import Axis


class GroupedProblem(GemmProblem):
    """The batch index is the group's, and picks only the right matrix."""

    def left(self, batch: Index, m: Index, k: Index) -> Access:
        return Access.at(self.anchors[0].args["self"], (m, k))

    def right(self, anchor: Node, batch: Index, k: Index, n: Index) -> Access:
        return Access.at(anchor.args["mat2"], (batch, k, n))


class GroupedPointers(Pointers):
    """No tile spans two groups. There are programs for the most tiles that any groups can need."""

    @cached_property
    def problem(self) -> GemmProblem:
        return GroupedProblem(self.spec)

    def row_tiles(self, knobs: Knobs) -> int:
        filled = min(self.spec.sizes["groups"], self.problem.m)
        return filled + (self.problem.m - filled) // knobs["block_m"]

    def locate_rows(self, writer: Writer, knobs: Knobs, batch: Axis, columns: Side) -> Tile:
        ends, groups = self.spec.anchors[0].args["offs"], self.spec.sizes["groups"]
        rows, block = self.problem.m, knobs["block_m"]
        writer.pdl_wait()
        writer.line(f"each = tl.arange(0, {next_power_of_two(groups)})")
        # Clamped, so that no offset can lead out of bounds. Rows past the last end are undefined, and join that group.
        for name, at in (("starts", "each - 1"), ("ends", "each")):
            address = f"{writer.evaluator.pointers[ends]} + ({at}) * {ends.type.strides[0]}"
            writer.line(f"{name} = tl.load({address}, ({at} >= 0) & ({at} < {groups - 1}), other={rows})")
            writer.line(f"{name} = tl.minimum(tl.maximum({name}, 0), {rows})")
        writer.line("starts = tl.where(each == 0, 0, starts)")
        writer.line(f"counts = (tl.maximum(ends - starts, 0) + {block - 1}) // {block}")
        writer.line("within = row_tile - (tl.cumsum(counts, 0) - counts)")
        writer.line("is_own = (within >= 0) & (within < counts)")
        writer.line("m_end = tl.sum(tl.where(is_own, ends, 0), 0)")
        with writer.block("if m_end == 0:"):
            writer.line("return")
        writer.line(f"m_start = tl.sum(tl.where(is_own, starts + within * {block}, 0), 0)")
        group = writer.scalar_axis("group", groups, "tl.sum(tl.where(is_own, each, 0), 0)")
        # The next group's rows are moved past the end, where every access masks them.
        writer.line(f"m = m_start + {writer.as_index(f'tl.arange(0, {block})')}{COLUMN}")
        writer.line(f"m = tl.where(m < m_end, m, {rows})")
        m = Axis("m", rows, is_ragged=True)
        return Tile(group, (Side(m, "m_start", block),), columns, (along(m), along(columns.axis)))


class GroupedLibrary(Library):
    def space(self) -> Space | None:
        """Elsewhere torch loops over the groups on the host, which a CUDA graph cannot replay."""
        has_kernel = self.device.capability // 10 in (9, 10) and self.spec.anchors[0].dtype == torch.bfloat16
        return {} if has_kernel and self.spec.anchors[0].op == GROUPED_MM else None
