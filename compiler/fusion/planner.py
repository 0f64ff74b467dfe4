"""From a captured graph to a plan."""

from __future__ import annotations

import graphlib
import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

import torch

from compiler.fusion.cats import shared_cats
from compiler.fusion.groups import Group, Grouping
from compiler.fusion.plan import Part, Phase, Plan, Slot, Step
from compiler.fusion.scatters import State, overwriting_bases, small_scatters
from compiler.fusion.spec import KernelSpec, operand_node
from compiler.fusion.storage import Buffer, Operand, Storage
from compiler.ir.graph import Graph, Node, sources_of
from compiler.ir.layout import ALIGNMENT, dense_strides, memory_order
from compiler.ir.narrow_ops import SCALED_MM
from compiler.ir.options import Switches
from compiler.ir.serialization import numbering
from compiler.lowering.ops.gradients import gradient_kind
from compiler.lowering.ops.table import kind_of, refusal
from compiler.passes.gemv import FEW_ROWS
from compiler.passes.phases import CONSTANT, PREPARE, RUN
from compiler.support.pacing import give_way

_PHASE_NAMES: tuple[Phase, ...] = get_args(Phase)


def fuse(graph: Graph, device: str, switches: Switches, frozen: bool, tf32: frozenset[str], state: State) -> Plan:
    """`tf32` holds the kinds of kernel for which torch's flags allow it."""
    grouping, storage = _group_and_store(graph, device, switches, state)
    groups = [*storage.written, *(group for group in grouping.groups if group.kind == "aten")]
    cutouts = {group: _Cutout(group, storage) for group in groups}
    numbers = {buffer: number for number, buffer in enumerate(storage.inputs)}
    specs: dict[tuple[str, str, bool], KernelSpec] = {}
    steps = []
    for group in _in_order(cutouts, graph):
        give_way()
        cutout = cutouts[group]
        allows_tf32 = group.kind in tf32 and group.anchors[0].dtype == torch.float32
        allows_tf32 = allows_tf32 and group.anchors[0].op != SCALED_MM
        spec = cutout.spec(allows_tf32 and switches.use("tf32"), device, frozen)
        inputs = tuple(Slot(numbers[each.buffer.whole], each.buffer.offset + each.offset) for each in cutout.operands)
        outputs = tuple(numbers.setdefault(buffer.whole, len(numbers)) for buffer in cutout.buffers)
        parts = tuple(Part(buffer.offset, buffer.within.type) if buffer.within else None for buffer in cutout.buffers)
        origins = tuple(dict.fromkeys(node.origin for node in cutout.originals if str(node.origin)))
        # Equal kernels share one spec. A signature leaves the device out.
        where = spec.outputs[0].device if spec.outputs else ""
        spec = specs.setdefault((spec.signature, where, spec.has_settled_weights), spec)
        phase = _PHASE_NAMES[group.phase]
        steps.append(Step(spec, inputs, outputs, phase, origins, group.unsupported, parts if any(parts) else ()))
    results = tuple((numbers[output.buffer.whole], output.type) for output in storage.outputs)
    buffers = tuple(buffer.type for buffer in numbers)
    plan = overwriting_bases(Plan(buffers, tuple(steps), results, frozen, frozenset()), switches, state)
    return replace(plan, options=frozenset(switches.applied))


def _group_and_store(graph: Graph, device: str, switches: Switches, state: State) -> tuple[Grouping, Storage]:
    grouping = Grouping(graph, device, switches)
    storage = Storage(graph, grouping, switches)
    cats = shared_cats(graph, grouping, storage, switches)
    in_place = small_scatters(graph, grouping, storage, switches, state).union(*(cat.runs for cat in cats))
    if in_place:
        grouping = Grouping(graph, device, switches, in_place)
        storage = Storage(graph, grouping, switches, cats)
    return grouping, storage


class _Cutout:
    """One group's subgraph: from the values that it stores back to the operands that it finds in memory."""

    def __init__(self, group: Group, storage: Storage) -> None:
        give_way()
        self._group, self._storage = group, storage
        self.buffers: list[Buffer] = storage.written.get(group, [])
        self.operands: dict[Operand, Node] = {}
        self.originals: list[Node] = []
        self._nodes: list[Node] = []
        self._copies: dict[Node, Node] = {}
        for node in (*group.anchors, *(buffer.node for buffer in self.buffers)):
            self._copy_with_operands(node)

    def spec(self, tf32: bool, device: str, frozen: bool) -> KernelSpec:
        group, anchor = self._group, self._group.anchors[-1]
        graph = Graph(list(self.operands.values()), self._nodes, [self._copies[buffer.node] for buffer in self.buffers])
        order: list[int] = []
        if group.kind == "reduction":
            order = memory_order(self._storage.layouts[anchor.source])
        elif group.kind == "pointwise":
            own = [buffer.type.strides for buffer in self.buffers if buffer.node is anchor]
            order = memory_order(own[0] if own else self._storage.layouts[anchor])
        # A copy of what no kernel can hold, such as a complex tensor, is left to ATen.
        is_foreign = group.is_materializer and refusal(Node("nbtune.cast", {"source": anchor}, anchor.type), device)
        kind = gradient_kind(self._copies[anchor], device) if group.kind == "aten" else None
        return KernelSpec(
            "aten" if is_foreign else kind or group.kind,
            graph,
            tuple(self._copies[node] for node in group.anchors),
            tuple(buffer.type for buffer in self.buffers),
            tuple(order),
            tf32,
            group.kind in ("matmul", "gemv") and anchor.shape[-2] <= FEW_ROWS and self._has_settled_weights(frozen),
        )

    def _has_settled_weights(self, frozen: bool) -> bool:
        """A call's first kernel has none: the user's own kernel before it may be writing them."""
        group, last_settled = self._group, PREPARE if frozen else CONSTANT
        rights = [self._copies[anchor.operands[-1]] for anchor in group.anchors]
        read = {node for right in rights for node in sources_of(right)}
        weights = [operand.buffer for operand, node in self.operands.items() if node in read]
        roles = [buffer.node.args["role"] for buffer in weights if not buffer.writers]
        are_written = any(writer.phase > last_settled for buffer in weights for writer in buffer.writers)
        follows = any(writer.phase == RUN for operand in self.operands for writer in operand.buffer.writers)
        return follows and not are_written and set(roles) <= {"weight", "constant"}

    def _copy_with_operands(self, root: Node) -> None:
        pending = [root]
        while pending:
            node = pending[-1]
            if node in self._copies:
                pending.pop()
            elif node not in self._group and (operand := self._operand(node)):
                self._copies[node] = self._input(operand)
            elif missing := [operand for operand in self._group.operands_of(node) if operand not in self._copies]:
                pending += reversed(missing)
            else:
                self._copies[node] = self._copy(node)

    def _input(self, operand: Operand) -> Node:
        alignment = math.gcd(ALIGNMENT, operand.offset * operand.type.dtype.itemsize)
        return self.operands.setdefault(operand, operand_node(operand.type, alignment))

    def _operand(self, node: Node) -> Operand | None:
        return self._storage.operands.get((self._group, node)) or self._storage.find(node, reader=self._group)

    def _copy(self, node: Node) -> Node:
        if node.op == "nbtune.restride":
            return self._copies[node.source]
        if node in self._group and (base := self._storage.bases.get(self._group)):
            copy = node.with_operands(self._copies.get)
            copy.args["self"] = self._input(base)
        else:
            copy = node.with_operands(self._copies.__getitem__)
        if node.is_tensor:  # Strides inside a kernel mean nothing, and must not tell equal kernels apart.
            copy.result = replace(node.type, strides=dense_strides(node.shape))
        self._nodes.append(copy)
        if kind_of(node) != "view" or node in self._group.anchors:
            self.originals.append(node)
        return copy


def _in_order(cutouts: dict[Group, _Cutout], graph: Graph) -> Iterator[Group]:
    """Topological order, and otherwise the model's order, so that random ops draw as in eager."""
    reads = {
        group: {writer for operand in cutout.operands for writer in operand.buffer.writers}
        for group, cutout in cutouts.items()
    }
    ordered = [group for group in cutouts if group.kind == "aten" and group.phase >= RUN]
    ordered.sort(key=lambda group: (group.phase, group.rank))
    for earlier, later in itertools.pairwise(ordered):
        reads[later].add(earlier)
    place = numbering(graph)
    groups = sorted(cutouts, key=lambda group: (group.phase, place[group.anchors[-1]]))
    priority = {group: number for number, group in enumerate(groups)}
    sorter = graphlib.TopologicalSorter(reads)
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for group in sorter.get_ready():
            heapq.heappush(ready, priority[group])
        group = groups[heapq.heappop(ready)]
        yield group
        sorter.done(group)
