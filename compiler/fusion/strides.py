"""Reads strides off index maps, and guesses the layout that each node is best stored in."""

from collections.abc import Iterator

from compiler.ir.graph import Graph, Node
from compiler.ir.layout import Strides, channels_last, dense_strides, densified, memory_order
from compiler.ir.options import Switches
from compiler.lowering.epilogue_index import axes_of, symbolic_position
from compiler.lowering.index import Position, weighted_sum
from compiler.lowering.ops.table import ATTENTION, LOWERINGS, kind_of, refusal

_LONGEST_CHAIN = 16  # Each view in a chain looks back along it, which without a limit takes quadratic time.


def view_chain(node: Node) -> Iterator[tuple[Node, Position]]:
    """The node and the nearest tensors that it is a view of, with the position there of any of its elements."""
    position = symbolic_position(node.shape)
    for _ in range(_LONGEST_CHAIN):
        yield node, position
        pull = LOWERINGS[node.op].pull if node.op in LOWERINGS and node.type.numel else None
        if pull is None:
            return
        node, position = node.source, pull(node, position)


def view_base(node: Node) -> Node:
    return list(view_chain(node))[-1][0]


def strided_view(shape: tuple[int, ...], position: Position, base: Strides) -> tuple[Strides, int] | None:
    """The strides and offset of a view whose elements lie at `position` in a tensor with strides `base`."""
    offset = weighted_sum(position, base)
    strides = offset.strides(axes_of(shape))
    if strides is None or min(strides, default=0) < 0:
        return None
    return _with_unit_dims(shape, strides), offset.offset


def strides_before(view: Node, strides: Strides) -> Strides | None:
    """The layout in which a view's source shares its memory, if there is one."""
    push = LOWERINGS[view.op].push if view.op in LOWERINGS else None
    found = push and strided_view(view.source.shape, push(view, symbolic_position(view.source.shape)), strides)
    return found[0] if found else None


def _with_unit_dims(shape: tuple[int, ...], strides: Strides) -> Strides:
    """Give each dimension of size 1 the stride that it would have outside those after it."""
    filled = list(strides)
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1:
            filled[dim] = max([1, *(shape[later] * filled[later] for later in range(dim + 1, len(shape)))])
    return tuple(filled)


def natural_layouts(graph: Graph, device: str, switches: Switches) -> dict[Node, Strides]:
    """Propagates layouts much as eager does, but starting from those that our anchors write best."""
    layouts = {node: node.type.strides for node in graph.inputs}
    for node in graph.nodes:
        if node.is_tensor:
            is_ours = node.op != "getitem" and not refusal(node, device)
            strides = _natural_layout(node, layouts, switches) if is_ours else node.type.strides
            strides = strides if kind_of(node) == "view" else densified(node.shape, strides)
            layouts[node] = _with_unit_dims(node.shape, strides)
            if is_ours and kind_of(node) == "pointwise":
                _align_tables(node, layouts)
    return layouts


def _align_tables(node: Node, layouts: dict[Node, Strides]) -> None:
    """A computed operand that is broadcast, as rotary angles are, takes its reader's order so that loads coalesce."""
    order = memory_order(layouts[node])
    inner = next((dim for dim in reversed(order) if node.shape[dim] > 1), None)
    if inner is None:
        return
    for table in node.operands:
        is_broadcast = len(table.shape) == len(node.shape) and table.type.numel < node.type.numel
        if not is_broadcast or table.shape[inner] == 1 or layouts[table][inner] <= 1:
            continue
        aligned = {table: dense_strides(table.shape, order)}
        while kind_of(table) == "view" and (before := strides_before(table, aligned[table])):
            aligned[table := table.source] = before
        if kind_of(table) == "pointwise":
            layouts |= {each: _with_unit_dims(each.shape, strides) for each, strides in aligned.items()}


def _natural_layout(node: Node, layouts: dict[Node, Strides], switches: Switches) -> Strides:
    lowering, rank = LOWERINGS[node.op], len(node.shape)
    if lowering.kind == "convolution" and switches.use("channels_last"):
        return channels_last(node.shape)
    is_stretched_pixel = lowering.kind == "window" and rank > 2 and set(node.source.shape[2:]) == {1}
    if is_stretched_pixel and node.source.op != "input" and switches.use("channels_last"):
        return channels_last(node.shape)  # One pixel has no layout to hand on.
    if node.op == ATTENTION and rank == 4:
        return dense_strides(node.shape, (0, 2, 1, 3))
    if lowering.pull:
        found = strided_view(node.shape, lowering.pull(node, symbolic_position(node.shape)), layouts[node.source])
        if found or node.shape == node.source.shape:
            return found[0] if found else layouts[node.source]
    elif lowering.kind in ("pointwise", "map", "window", "reduction") and node.op != "aten.layer_norm.default":
        for operand in node.operands:
            comparable = operand.shape == node.shape if lowering.kind == "pointwise" else len(operand.shape) == rank
            if comparable and 0 not in layouts[operand]:
                return layouts[operand]
    return dense_strides(node.shape)
