"""Fuses ops into the epilogues of anchors. An op that joins none is inlined into each kernel that reads it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field

from compiler.fusion.attention import (
    inlined_gathers,
    normed_keys,
    pinned_parts,
    score_terms,
    sorted_masks,
    unstored_score_terms,
)
from compiler.fusion.strides import view_base
from compiler.ir.graph import Graph, Node, sources_of
from compiler.ir.options import Switches
from compiler.ir.serialization import numbering
from compiler.lowering.epilogue_index import propagate, symbolic_position
from compiler.lowering.index import Position, broadcast
from compiler.lowering.ops.reductions import Row
from compiler.lowering.ops.scatters import needs_own_kernel
from compiler.lowering.ops.table import LOWERINGS, kind_of, refusal, row_dims
from compiler.lowering.value import Axis
from compiler.passes.gemv import find_gemvs, find_prologues, prologue_of
from compiler.passes.handwritten import find_attention
from compiler.passes.narrow_weights import widening_ops
from compiler.passes.phases import BACKWARD, RUN, phases_of
from compiler.passes.projections import are_gated
from compiler.support.pacing import give_way

_LOAD_COST = 4
_SHARED_COST = 24  # Above this, a value that several ops use is computed once and stored.
_LARGEST_SIZE = 400  # Above this, a kernel would take too long to build.
_MAP_SIZE = 8  # A view's or map's index arithmetic. It is cheap to run, but its code must be built all the same.
_LONGEST_EPILOGUE = 96
_MOST_LANES = 8
_MANY_USERS = 3
_BROADCAST = 64  # How often an operand's elements repeat, at least, to count as statistics.
_MANY_LOADS, _MANY_ELEMENTS = 3, 1 << 20
_ROTATION_OPS = 6  # Between a slice and the sum, at most.
_SINES = ("aten.sin.default", "aten.cos.default")
_INLINED = ("view", "map", "pointwise")
_DEEP_GEMM, _LARGE_GEMM = 512, 1 << 30


@dataclass(eq=False)
class Group:
    """One kernel's anchors and their epilogue."""

    kind: str
    anchors: list[Node]
    phase: int
    rank: int = -1
    """Its place in `Grouping.groups`. A group reads only from groups of a lower rank or an earlier phase."""
    positions: dict[Node, Position] = field(default_factory=dict)
    """Its members, each with the position in it that corresponds to the anchor's."""
    inner: tuple[Node, ...] = ()
    """Members that can never be stored."""
    lanes: dict[Node, Node] = field(default_factory=dict)
    """For each member of a GEMV's kernel, an anchor. Members with different ones are computed by other programs."""
    row: Row | None = None
    unsupported: str | None = None

    @property
    def is_materializer(self) -> bool:
        """Whether it was added after grouping only to store its anchor. Such a group has no members."""
        return self.rank < 0

    @property
    def takes_any_output(self) -> bool:
        """Whether it can have an epilogue, and store any of its members in any layout."""
        return self.kind not in ("aten", "scatter")

    @property
    def is_bare(self) -> bool:
        return all(member is self.anchors[0] or kind_of(member) == "view" for member in self.positions)

    @property
    def is_large_gemm(self) -> bool:
        depth = self.anchors[0].operands[-1].shape[-2] if self.kind == "matmul" else 0
        return depth >= _DEEP_GEMM and depth * self.anchors[0].type.numel >= _LARGE_GEMM

    def operands_of(self, node: Node) -> list[Node]:
        """Those that the kernel reads, which a scatter's base is not."""
        return node.operands[1:] if self.kind == "scatter" and node is self.anchors[0] else node.operands

    def __contains__(self, node: Node) -> bool:
        return node in self.positions or node in self.inner


class Grouping:
    """Each node in turn starts a group, joins the latest one that it reads, or is deferred to its readers."""

    def __init__(self, graph: Graph, device: str, switches: Switches, in_place: Container[Node] = ()) -> None:
        """`in_place` has the cats that their pieces' kernels write, and the small scatters that get a kernel."""
        self.device, self.switches, self._in_place = device, switches, in_place
        self.users, self._numbers = graph.users(), numbering(graph)
        self.groups: list[Group] = []
        self.group_of: dict[Node, Group] = {}
        self.phase = phases_of(graph)
        self._latest: dict[Node, int] = {}
        """The highest rank among the groups of its own phase that a node depends on."""
        self._work: dict[Node, dict[Node, int]] = {}
        """For a deferred node: the cost of recomputing it, by the nodes that contribute."""
        self._code: dict[Node, dict[Node, int]] = {}
        """For a deferred node: the size of the code that recomputes it, in the same units."""
        matches = find_attention(graph, device)
        self._attention = {match.result: match for match in matches if switches.use("attention")}
        self._inner = {node for match in self._attention.values() for node in match.inner}
        self._gemvs = find_gemvs(graph, device, switches, self.phase)
        self._prologues = find_prologues(graph, device, self._gemvs, self.users, self.phase)
        self._inner |= self._prologues
        self._in_no_epilogue = inlined_gathers(graph.nodes) | sorted_masks(self._attention.values())
        terms = score_terms(graph.nodes, self._attention.values())
        self.unstored = self._in_no_epilogue | unstored_score_terms(terms, device)
        """The ops of a bias or mask that each kernel computes for itself."""
        self.widened = _widened_on_load(graph, self.phase, switches)
        """For each GEMM that computes its right operand from a narrow weight, the ops that do so."""
        self.unstored |= {node for ops in self.widened.values() for node in ops}
        self._pinned = {part for term in terms for part in pinned_parts(term, self.unstored)}
        self._kept_deferred = self.unstored | normed_keys(graph.nodes, self._attention.values())
        for node in graph.nodes:
            give_way()
            self._place(node)

    def cost(self, node: Node) -> int:
        return sum(self._work_of(node).values())

    def code_size(self, node: Node) -> int:
        return sum(self._code_of(node).values())

    def operands_reading_base(self, scatter: Node) -> list[Node]:
        """Those that, inlined into the scatter's kernel, would read the memory that it writes."""
        base = view_base(scatter.source)

        def reads_base(operand: Node) -> bool:
            seen, pending = {operand}, [operand]
            while pending:
                if view_base(node := pending.pop()) is base:
                    return True
                fresh = set(node.operands) - seen if node in self._work else set()
                seen |= fresh
                pending += fresh
            return False

        return [operand for operand in dict.fromkeys(scatter.operands[1:]) if reads_base(operand)]

    def _work_of(self, node: Node) -> dict[Node, int]:
        return self._work.get(node, {node: _LOAD_COST})

    def _code_of(self, node: Node) -> dict[Node, int]:
        return self._code.get(node, {node: _LOAD_COST})

    def _place(self, node: Node) -> None:
        phase = self.phase[node]
        ranks = [self._latest.get(operand, -1) for operand in node.operands if self.phase[operand] == phase]
        self._latest[node] = max(ranks, default=-1)
        kind = kind_of(node)
        if node.op == "getitem":
            self._join(self.group_of[node.source], node, ())
        elif reason := refusal(node, self.device):
            self._start("aten", node, ()).unsupported = reason
        elif node in self._inner or (node in self._in_place and node.op == "aten.cat.default"):
            return
        elif node in self._in_place or needs_own_kernel(node):
            self._start("scatter", node, symbolic_position(node.shape))
        elif match := self._attention.get(node):
            group = self._start("attention", node, symbolic_position(node.shape))
            group.anchors, group.inner = [match.scores, match.softmax, node], match.inner
        elif kind == "reduction":
            self._place_reduction(node)
        elif node in self._gemvs:
            self._place_gemv(node)
        elif kind == "matmul" and (partner := self._gate_partner(node)):
            partner.anchors.append(node)
            self._join(partner, node, symbolic_position(node.shape))
        elif kind not in _INLINED:
            self._start("pointwise" if kind == "window" else str(kind), node, symbolic_position(node.shape))
        elif not self._extend_epilogue(node):
            self._defer(node)

    def _start(self, kind: str, anchor: Node, position: Position) -> Group:
        group = Group(kind, [anchor], self.phase[anchor], len(self.groups))
        self.groups.append(group)
        self._join(group, anchor, position)
        return group

    def _join(self, group: Group, node: Node, position: Position) -> None:
        group.positions[node], self.group_of[node], self._latest[node] = position, group, group.rank
        self._work.pop(node, None)
        self._code.pop(node, None)

    def _can_read(self, group: Group, operand: Node) -> bool:
        return self.phase[operand] < group.phase or self._latest.get(operand, -1) < group.rank

    def _extend_epilogue(self, node: Node) -> bool:
        if self._latest[node] < 0 or node in self._in_no_epilogue:
            return False
        group = self.groups[self._latest[node]]
        inside = [operand for operand in node.operands if operand in group.positions]
        if not inside or not group.takes_any_output or len(group.positions) > _LONGEST_EPILOGUE:
            return False
        if not all(operand in inside or self._can_read(group, operand) for operand in node.operands):
            return False
        position, lanes = propagate(node, group.positions, group.row), {group.lanes.get(each) for each in inside}
        if position is None or len(lanes) > 1:
            return False
        if kind_of(node) == "pointwise":
            aligned = all(broadcast(position, operand.shape) == group.positions[operand] for operand in inside)
            # A gradient that forks goes on to reductions, which would each need their branch stored.
            forks = group.phase == BACKWARD and not group.row and any(len(self.users[op]) > 1 for op in inside)
            is_left = self._is_left_to_norm(group, node) or self._stays_bare(group, node)
            is_left = is_left or self._is_left_to_rotation(node, inside[0])
            if not aligned or forks or is_left or not self.switches.use("epilogue"):
                return False
        if lane := lanes.pop():
            group.lanes[node] = lane
        self._join(group, node, position)
        return True

    def _place_gemv(self, gemv: Node) -> None:
        """Joins the others of its row. Alone and with no prologue it stays a GEMM, with all of a GEMM's variants."""
        left, position = gemv.operands[-2], symbolic_position(gemv.shape)
        siblings = (self.group_of[user] for user in self.users[left] if user in self._gemvs and user in self.group_of)
        for group in siblings:
            has_room = len(group.anchors) < _MOST_LANES and group.anchors[0].operands[-2] is left
            if has_room and all(self._can_read(group, operand) for operand in gemv.operands):
                gate = next((other for other in group.anchors if are_gated(other, gemv, self.users)), None)
                group.lanes[gemv] = group.lanes[gate] if gate and self.switches.use("gated_activation") else gemv
                group.anchors.append(gemv)
                self._join(group, gemv, position)
                break
        else:
            group = self._start("matmul", gemv, position)
            group.lanes[gemv], group.inner = gemv, prologue_of(gemv, self._prologues)
        if (group.inner or len(set(group.lanes.values())) > 1) and self.switches.use("gemv"):
            group.kind = "gemv"

    def _gate_partner(self, gemm: Node) -> Group | None:
        """The group of an earlier GEMM with the same left operand, where one of the two gates the other."""
        left, right = gemm.operands[-2:]
        for other in self.users[left]:
            group = self.group_of.get(other)
            if not group or group.kind != "matmul" or group.anchors != [other] or other.operands[-2] is not left:
                continue
            if group.phase != self.phase[gemm] or not all(self._can_read(group, node) for node in gemm.operands):
                continue
            if right is not left and are_gated(other, gemm, self.users) and self.switches.use("gated_activation"):
                return group
        return None

    def _is_left_to_norm(self, group: Group, node: Node) -> bool:
        """Whether to leave a residual add to the next norm: cuBLAS wins large GEMMs, but only with no epilogue."""
        is_residual = node.op == "aten.add.Tensor" and [each.shape for each in node.operands] == [node.shape] * 2
        if not (is_residual and group.is_bare and group.is_large_gemm):
            return False
        reader = node
        while self.users[reader] and kind_of(reader) == "pointwise" and (reader is node or len(reader.operands) <= 1):
            reader = self.users[reader][0]
        return kind_of(reader) == "reduction" and self.switches.use("residual_in_norm")

    def _is_left_to_rotation(self, node: Node, operand: Node) -> bool:
        """Whether its one reader also reads slices of `operand`, as a rotary embedding does. Both would be stored."""
        others = [each for each in node.operands if each is not operand]
        is_scaling = node.op == "aten.mul.Tensor" and all(each.type.numel < node.type.numel for each in others)
        if not is_scaling or len(self.users[node]) != 1 or node.type.numel < _MANY_ELEMENTS:
            return False
        front = {user for user in self.users[operand] if user.op == "aten.slice.Tensor"}
        for _ in range(_ROTATION_OPS):
            front = {user for each in front for user in self.users[each] if kind_of(user) in _INLINED}
            if self.users[node][0] in front:
                return True
        return False

    def _stays_bare(self, group: Group, node: Node) -> bool:
        """Whether, in training, a GEMM's epilogue would move no fewer bytes than the kernels that come after it."""
        if group.kind not in ("matmul", "convolution") or not group.is_bare:
            return False
        if group.phase != BACKWARD:
            users = (user for member in group.positions for user in self.users[member])
            return group.is_large_gemm and any(self.phase[user] == BACKWARD for user in users)
        is_norms_mask = node.op == "aten.where.self" and all(map(_widens, self.users[node]))
        return is_norms_mask or (group.is_large_gemm and _widens(node))

    def _defer(self, node: Node) -> None:
        """Leaves a node to be inlined into its readers, unless recomputing it would cost too much."""
        if node in self._pinned:  # It will be in memory, and cost its readers a load.
            return
        lowering = LOWERINGS[node.op]
        work = {part: cost for operand in node.operands for part, cost in self._work_of(operand).items()}
        # Through a map the same operand is read at another position, so no work is shared with its other uses.
        if lowering.kind == "pointwise":
            self._work[node] = work | {node: lowering.cost}
            code = {part: size for operand in node.operands for part, size in self._code_of(operand).items()}
            self._code[node] = code | {node: lowering.cost}
        else:
            self._work[node] = {node: lowering.cost + sum(work.values())}
            self._code[node] = {node: max(lowering.cost, _MAP_SIZE) + sum(map(self.code_size, node.operands))}
        is_costly = lowering.kind != "view" and len(self.users[node]) > 1 and self._repeated_cost(node) > _SHARED_COST
        is_costly |= self._is_in_every_layer(node) and self.cost(node) > _SHARED_COST / 2 and is_worth_storing(node)
        is_costly |= self.phase[node] == BACKWARD and len(self.users[node]) > 1 and self._reads_much(node)
        is_costly = is_costly and node not in self._kept_deferred
        is_costly = is_costly and not (self.phase[node] == BACKWARD and self._has_one_reader(node))
        if is_costly and self.phase[node] == BACKWARD and _widens(node) and node.source in self._work:
            self._start("pointwise", node.source, symbolic_position(node.shape))
            self._place(node)
        elif is_costly or (self.code_size(node) > _LARGEST_SIZE and is_worth_storing(node)):
            self._start("pointwise", node, symbolic_position(node.shape))

    def _is_in_every_layer(self, node: Node) -> bool:
        """Whether each layer would repeat it: a decoding step waits for anything, and all wait for rotary sines."""
        if self.phase[node] != RUN or len(self.users[node]) <= _MANY_USERS:
            return False
        inlined = sources_of(node, self._work.__contains__)
        return len(self._gemvs) > _MANY_USERS or any(each.op in _SINES and each in self._work for each in inlined)

    def _repeated_cost(self, node: Node) -> int:
        """A gradient's kernels are bound by memory. What they make of a channel's statistics costs them nothing."""
        if self.phase[node] != BACKWARD:
            return self.cost(node)
        return sum(cost for part, cost in self._work[node].items() if _BROADCAST * part.type.numel > node.type.numel)

    def _reads_much(self, node: Node) -> bool:
        """Whether to recompute it would move more bytes than to store it, as for a residual block's masked gradient."""
        loads = [each for each in self._work[node] if each in self.group_of and each.shape == node.shape]
        return kind_of(node) == "pointwise" and len(loads) >= _MANY_LOADS and node.type.numel >= _MANY_ELEMENTS

    def _has_one_reader(self, node: Node) -> bool:
        """Whether all its uses meet again within one pointwise expression, as those of a gradient's `tanh` do."""
        front = set(self.users[node])
        for _ in range(_LONGEST_EPILOGUE):
            if not all(kind_of(each) == "pointwise" and each.shape == node.shape for each in front):
                break
            if len(front) == 1:
                return True
            front.remove(earliest := min(front, key=self._numbers.__getitem__))
            if not self.users[earliest]:
                break
            front.update(self.users[earliest])
        return False

    def _place_reduction(self, node: Node) -> None:
        source = node.source
        row = Row(symbolic_position(source.shape), source.shape, tuple(row_dims(node)), Axis("row", 1))
        position = propagate(node, {}, row)
        assert position is not None
        if group := self._group_over_same_rows(node, row):
            group.anchors.append(node)
            self._join(group, node, position)
            return
        adopted = self._shared_prologue(source)
        group = self._start("reduction", node, position)
        group.row = row
        group.anchors[:0] = adopted[:1]  # The positions of the others follow from the first one's.
        for member in adopted:
            self._join(group, member, row.position)

    def _group_over_same_rows(self, node: Node, row: Row) -> Group | None:
        source = node.source
        producers = [self.groups[self._latest[node]]] if self._latest[node] >= 0 else []
        siblings = [self.group_of[user] for user in self.users[source] if user in self.group_of]
        for group in (*producers, *siblings, *self.groups[-1:]):
            if group.row != row or group.phase != self.phase[node] or len(group.positions) > _LONGEST_EPILOGUE:
                continue
            position = group.positions.get(source)
            reads_source = self._can_read(group, source) if position is None else position == row.position
            reads_rest = all(self._can_read(group, operand) for operand in node.operands[1:])
            if reads_source and reads_rest and self.switches.use("epilogue"):
                return group
        return None

    def _shared_prologue(self, source: Node) -> list[Node]:
        """Pointwise ops before a reduction whose results later ops use too, such as a residual sum before a norm."""
        chain: list[Node] = []
        node = source
        while node in self._work and kind_of(node) == "pointwise" and self.phase[node] == self.phase[source]:
            placed_users = [user for user in self.users[node] if user in self._latest]
            if len(placed_users) > 1 or node.shape != source.shape or node in self.unstored:
                break
            chain.insert(0, node)
            if len(node.operands) != 1:
                break
            node = node.source
        shared = any(len(self.users[member]) > 1 for member in chain)
        return chain if shared and self.switches.use("pointwise") else []


def _widened_on_load(graph: Graph, phase: dict[Node, int], switches: Switches) -> dict[Node, list[Node]]:
    gemms = () if graph.has_backward or "pointwise" in switches.disabled else graph.nodes
    found = {node: ops for node in gemms if (ops := widening_ops(node)) and not refusal(node, node.type.device)}
    each_call = {node: [each for each in ops if phase[each] == RUN] for node, ops in found.items()}
    return each_call if found and switches.use("narrow_weights") else {}


def _widens(node: Node) -> bool:
    return node.op == "nbtune.cast" and node.dtype.itemsize > node.source.dtype.itemsize


def is_worth_storing(node: Node) -> bool:
    """False for a view that repeats its source's elements, or that only marks a layout or a phase."""
    if kind_of(node) != "view":
        return True
    return node.op not in ("nbtune.restride", "nbtune.recall") and node.type.numel <= node.source.type.numel
