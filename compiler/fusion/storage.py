"""Decides which values are stored, by which kernel and in which layout. Nothing is stored unless asked for."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from compiler.fusion.attention import pinned_parts
from compiler.fusion.demands import Accept, Demand, demands_of, exactly, has_wider_pixels, padded_shape
from compiler.fusion.groups import Group, Grouping, is_worth_storing
from compiler.fusion.strides import natural_layouts, strided_view, strides_before, view_base, view_chain
from compiler.ir.attention_op import SHORT_SEQUENCE
from compiler.ir.graph import Graph, Node, TensorType, sources_of
from compiler.ir.layout import Strides, dense_strides, densified, memory_order, same_layout
from compiler.ir.options import Switches
from compiler.lowering.index import weighted_sum
from compiler.lowering.ops.table import is_trivial, kind_of
from compiler.passes.phases import BACKWARD, CONSTANT, RUN
from compiler.support.pacing import give_way

_MANY_ELEMENTS = 1 << 20
_CHEAP = 8  # What an expression may cost and still be recomputed in every call, or at every use.
_LONG_INDEXING = 96  # The code that views may add to each read, where a window reads an element many times.
_MOST_REPEATED = 12  # Trivial ops of an epilogue that a reader may repeat.


@dataclass(frozen=True, eq=False)
class Buffer:
    node: Node
    type: TensorType
    writer: Group | None
    """None for an input of the graph, and for a cat that is written piece by piece."""
    within: Buffer | None = None
    """The buffer that it is a slice of, starting at `offset`."""
    offset: int = 0
    pieces: tuple[Buffer, ...] = ()

    @property
    def whole(self) -> Buffer:
        return self.within or self

    @property
    def writers(self) -> list[Group]:
        return [buffer.writer for buffer in (self, *self.pieces) if buffer.writer]


@dataclass(frozen=True)
class SharedCat:
    """A cat whose pieces are written into its buffer."""

    node: Node
    dim: int
    strides: Strides
    pieces: list[Node]
    runs: dict[Node, range]
    """Each cat that lies in the buffer, itself included, with the numbers of its pieces."""


@dataclass(frozen=True)
class Operand:
    """A strided view of a buffer."""

    buffer: Buffer
    type: TensorType
    offset: int


class Storage:
    def __init__(self, graph: Graph, grouping: Grouping, switches: Switches, cats: Sequence[SharedCat] = ()) -> None:
        self._grouping, self._switches = grouping, switches
        self.layouts = natural_layouts(graph, grouping.device, switches)
        self.inputs = [Buffer(node, node.type, None) for node in graph.inputs]
        self.written: dict[Group, list[Buffer]] = defaultdict(list)
        self.operands: dict[tuple[Group, Node], Operand] = {}
        """The operands that anchors need whole in memory."""
        self.bases: dict[Group, Operand] = {}
        """What each scatter starts from. Its other operands may read the same node from elsewhere."""
        self._buffers: dict[Node, list[Buffer]] = defaultdict(list, {buffer.node: [buffer] for buffer in self.inputs})
        self._unread = list(grouping.groups)
        """The groups whose reads are still to be placed."""
        self._forks: dict[Hashable, tuple[Group, set[Node]]] = {}
        """By what they read and their layout: materializers that others may join, each with all that it computes."""

        for group in grouping.groups:
            for node in group.positions if not group.takes_any_output else ():
                if node.is_tensor:
                    self._store(node, self.layouts[node], group)
        for cat in cats:
            self._share(cat)
        # Readers that need a particular layout come first, so that the others can share their buffers.
        for group in grouping.groups:
            self._place_operands(group)
        self.outputs: list[Operand] = []
        for output in graph.outputs:
            self.outputs.append(self._own_buffer(output))
        while self._unread:
            self._place_reads(self._unread.pop(0))

    def find(
        self, node: Node, accept: Accept = lambda strides, offset: True, reader: Group | None = None
    ) -> Operand | None:
        """The node as a view of a buffer that exists already, and that `reader` does not write itself."""
        for base, position in view_chain(node):
            for buffer in self._buffers.get(base, ()):
                if reader and buffer.writer is reader:
                    break  # Later copies may be made from this one.
                view = strided_view(node.shape, position, buffer.type.strides)
                if view and accept(*view):
                    return Operand(buffer, replace(node.type, strides=view[0]), view[1])
        return None

    def buffers_of(self, node: Node) -> list[Buffer]:
        return self._buffers.get(node, [])

    def copied(self) -> set[Node]:
        """The nodes that are stored, and those of which a slice is."""
        stored = {buffer.node for buffers in self.written.values() for buffer in buffers}
        return stored | {base for node in stored if (base := view_base(node)).type.numel > node.type.numel}

    def _share(self, cat: SharedCat) -> None:
        whole = Buffer(cat.node, replace(cat.node.type, strides=cat.strides), None)
        lengths = (piece.shape[cat.dim] * cat.strides[cat.dim] for piece in cat.pieces)
        offsets = list(itertools.accumulate(lengths, initial=0))
        pieces = [self._store_piece(piece, whole, offset) for piece, offset in zip(cat.pieces, offsets, strict=False)]
        for node, run in cat.runs.items():
            tensor, own = replace(node.type, strides=cat.strides), tuple(pieces[run.start : run.stop])
            self._buffers[node].insert(0, Buffer(node, tensor, None, whole, offsets[run.start], own))

    def _store_piece(self, piece: Node, whole: Buffer, offset: int) -> Buffer:
        """Has its own kernel write it into its slice, or else a kernel that does only that."""
        phase = self._grouping.phase[whole.node]
        node, strides = self._earliest(piece, whole.type.strides)
        writer = self._grouping.group_of.get(node)
        is_inlined = writer is None and kind_of(node) not in (None, "view") and node.op != whole.node.op
        is_original = self._grouping.phase[node] == phase and (
            is_inlined or bool(writer and writer.takes_any_output and not self._would_scatter(node, strides))
        )
        if writer is None or not is_original:
            writer = self._materializer(node, phase)
        buffer = Buffer(node, replace(node.type, strides=strides), writer, whole, offset)
        self.written[writer].append(buffer)
        if is_original:  # The other readers of a copy keep to what it was made from.
            self._buffers[node].append(buffer)
        return buffer

    def _place_operands(self, group: Group) -> None:
        if group.kind == "attention":
            self._place_score_terms(group)
        elif group.kind == "scatter":
            self._place_base(group)
        for anchor in group.anchors:
            for demand in demands_of(group.kind, anchor, self.layouts.get(anchor), self._switches):
                if anchor in self._grouping.widened and demand.node is anchor.operands[-1]:
                    continue
                found = self._slice_for(anchor, demand) or self._in_memory(demand)
                # Libraries choose their kernels by all strides, even those of dimensions of size 1.
                if same_layout(demand.node.shape, found.type.strides, demand.strides):
                    found = replace(found, type=replace(found.type, strides=demand.strides))
                self.operands[group, demand.node] = found

    def _slice_for(self, anchor: Node, demand: Demand) -> Operand | None:
        """Some of the channels of a shared cat, which a convolution reads where they are."""
        if kind_of(anchor) != "convolution" or demand.node is not anchor.source or anchor.args["groups"] > 1:
            return None
        found = self.find(demand.node, has_wider_pixels(demand))
        return found if found and found.buffer.within else None

    def _place_base(self, group: Group) -> None:
        """Lays a scatter's base out as its result, in memory that it may be able to overwrite."""
        [scatter], grouping = group.anchors, self._grouping
        base, root, strides = scatter.source, view_base(scatter.source), self.layouts[scatter]
        is_fresh = root in grouping.group_of or self._is_written(root)
        if grouping.phase[root] != group.phase or not (is_fresh or root.args.get("role") == "state"):
            self.bases[group] = self._private(base, strides, group.phase)
            return
        found = self._in_memory(exactly(base, strides))
        self.bases[group] = replace(found, type=replace(found.type, strides=strides))
        for operand in grouping.operands_reading_base(scatter):
            if operand.type.numel < base.type.numel:
                self.operands[group, operand] = self._private(operand, self._natural(operand), group.phase)

    def _is_written(self, node: Node) -> bool:
        return any(buffer.writers for buffer in self.buffers_of(node))

    def _private(self, node: Node, strides: Strides, phase: int) -> Operand:
        """The node in a buffer of its own, which no other reader finds."""
        materializer = self._materializer(node, phase)
        buffer = Buffer(node, replace(node.type, strides=strides), materializer)
        self.written[materializer].append(buffer)
        return Operand(buffer, buffer.type, 0)

    def _place_score_terms(self, group: Group) -> None:
        """Stores a bias or mask that is computed from weights, contiguous along the keys, or else its parts."""
        for member in (*group.inner[1:], group.anchors[-1]):
            for operand in (operand for operand in member.operands if operand not in group and operand.shape):
                for part in pinned_parts(operand, self._grouping.unstored):
                    self.operands[group, part] = self._in_memory(exactly(part, tuple(part.args["strides"])))
                base = view_base(operand)
                is_prepared = self._grouping.phase[operand] < group.phase and base.op != "input"
                is_prepared = is_prepared and base not in self._grouping.unstored
                if is_prepared and base.type.numel == operand.type.numel and self._grouping.cost(base) > _CHEAP:
                    self._in_memory(Demand(operand, dense_strides(operand.shape), lambda strides, _: strides[-1] == 1))

    def _natural(self, node: Node) -> Strides:
        if kind_of(node) == "matmul" and len(node.shape) == 2 and (padded := padded_shape(node, 1, self._switches)):
            return dense_strides(padded)
        is_gradient = self._grouping.phase[node] == BACKWARD and len(node.shape) > 1 and self.layouts[node][-1] == 1
        if is_gradient and (padded := padded_shape(node, -1, self._switches)):  # Both of its GEMMs then read one copy.
            return dense_strides(padded, memory_order(self.layouts[node]))
        return densified(node.shape, self.layouts[node])

    def _in_memory(self, demand: Demand) -> Operand:
        node, strides, accept = demand
        if found := self.find(node, accept):
            return found
        base, position = list(view_chain(node))[-1]
        natural = self._natural(base)
        view = strided_view(node.shape, position, natural)
        if view and accept(*view) and base not in self._buffers:
            self._store(base, natural)
        else:
            stored, layout = self._earliest(node, strides)
            self._store(stored, layout, self._materializer(stored) if self._would_scatter(stored, layout) else None)
        found = self.find(node, lambda found, offset: accept(found, offset) or same_layout(node.shape, found, strides))
        assert found is not None
        return found

    def _would_scatter(self, node: Node, strides: Strides) -> bool:
        """Whether a GEMM's epilogue would write this layout uncoalesced."""
        group = self._grouping.group_of.get(node)
        if not group or group.kind not in ("matmul", "convolution") or node.type.numel < _MANY_ELEMENTS:
            return False
        terms = weighted_sum(group.positions[node], strides).terms
        return any(factor == 1 and atom.operator == "//" for atom, factor in terms)

    def _earliest(self, node: Node, strides: Strides) -> tuple[Node, Strides]:
        """The earliest tensor in a chain of views that can be stored instead of the last, since more can share it."""
        stored, layout = node, strides
        for base, position in list(view_chain(node))[1:]:
            before = strides_before(stored, layout)
            view = None if before is None else strided_view(node.shape, position, before)
            if before is None or view is None or not same_layout(node.shape, view[0], strides):
                break
            stored, layout = base, before
        return stored, layout

    def _own_buffer(self, output: Node) -> Operand:
        """Gives an output a whole buffer that each call writes, and that no other output shares."""
        taken = {operand.buffer.whole for operand in self.outputs}
        if self._grouping.phase[output] >= RUN and output.type.numel:
            buffer = self._in_memory(exactly(output, output.type.strides)).buffer
            if buffer.writers and buffer.whole not in taken and buffer.whole.type.extent == output.type.extent:
                return Operand(buffer, output.type, 0)
        return self._private(output, output.type.strides, RUN)

    def _store(self, node: Node, strides: Strides, writer: Group | None = None) -> None:
        give_way()
        if writer is None:
            writer = self._grouping.group_of.get(node)
            if writer is None or not writer.takes_any_output:
                writer = self._sibling(node, strides) or self._materializer(node)
        buffer = Buffer(node, replace(node.type, strides=strides), writer)
        self._buffers[node].append(buffer)
        self.written[writer].append(buffer)

    def _sibling(self, node: Node, strides: Strides) -> Group | None:
        """Where a large gradient forks, as at a gate, one kernel computes the branches and reads it once."""
        grouping = self._grouping
        if grouping.phase[node] != BACKWARD or node in grouping.group_of or node.type.numel < _MANY_ELEMENTS:
            return None
        found = sources_of(node, lambda each: grouping.phase[each] == BACKWARD and each not in grouping.group_of)
        read = frozenset(each for each in found if grouping.phase[each] == BACKWARD and each in grouping.group_of)
        if kind_of(node) != "pointwise" or not any(each.type.numel == node.type.numel for each in read):
            return None
        group, own = self._forks.get(key := (read, node.shape, strides), (None, set()))
        if group in self._unread and node not in own and set(found).isdisjoint(group.anchors):
            group.anchors.append(node)
        else:
            group, own = self._forks[key] = self._materializer(node), set()
        own.update(found)
        return group

    def _materializer(self, node: Node, earliest: int = CONSTANT) -> Group:
        """A kernel that only computes `node`, or copies it if it is in memory already."""
        group = Group("pointwise", [node], max(earliest, self._grouping.phase[node]))
        self._unread.append(group)
        return group

    def _place_reads(self, group: Group) -> None:
        """Make sure that all else a group reads is in memory, or can be computed from what is."""
        seen: set[tuple[Node, bool]] = set()
        pending = [(anchor, True) for anchor in group.anchors] if group.is_materializer else []
        for member in (*group.inner, *group.positions):
            outside = [operand for operand in group.operands_of(member) if operand not in group]
            pending += [
                (node, self._reads_once(group, member, node)) for node in outside if (group, node) not in self.operands
            ]
        while pending:
            node, once = read = pending.pop()
            if read in seen or self.find(node, reader=group):
                continue
            seen.add(read)
            if node in self._grouping.group_of:
                self._store_for_reading(node)
            elif self._inlines(node, group, once):
                pending += [(operand, once) for operand in node.operands]
            else:
                self._store(node, self._natural(node))

    def _reads_once(self, group: Group, member: Node, operand: Node) -> bool:
        """Whether each element of the operand is needed so few times that computing it there costs little."""
        if group.kind == "gemv" and (member in group.inner or member in group.anchors):
            return False
        if group.kind != "attention" or (member in group.positions and member not in group.anchors):
            return kind_of(member) != "window"
        if member is not group.anchors[0] or operand not in member.operands[:2]:
            return False
        if operand is member.source:
            return True
        base = view_base(operand)  # The keys, which each block of queries would compute again.
        is_computed = base not in self._grouping.group_of and base.op != "input"
        is_short = max(member.shape[-2], operand.shape[-2]) <= SHORT_SEQUENCE
        return is_computed and is_short and self._switches.use("rotary")

    def _inlines(self, node: Node, reader: Group, once: bool) -> bool:
        if kind_of(node) == "view":
            indexing = self._grouping.code_size(node) - self._grouping.cost(node)
            return once or indexing <= _LONG_INDEXING or not is_worth_storing(node)
        if reader.is_materializer and node in reader.anchors and self._grouping.phase[node] == reader.phase:
            return True
        cheap = self._grouping.cost(node) <= _CHEAP and kind_of(node) == "pointwise"
        same_phase = self._grouping.phase[node] == reader.phase
        return (cheap or (once and same_phase) or node in self._grouping.unstored) and self._switches.use("pointwise")

    def _store_for_reading(self, node: Node) -> None:
        """Stores a group's member, or better an earlier one from which its reader can recompute it cheaply."""
        group, chain = self._grouping.group_of[node], [node]
        while node not in group.anchors and is_trivial(node) and len(chain) <= _MOST_REPEATED:
            chain.append(node := node.source)
        if not any(buffer.writer is group for member in chain for buffer in self._buffers.get(member, ())):
            smallest = min(reversed(chain), key=lambda member: member.dtype.itemsize)
            self._store(smallest, self._natural(smallest))
