"""Chooses the cats whose pieces are written straight into one buffer, so that joining them costs no copy."""

from __future__ import annotations

from collections import Counter, defaultdict

from compiler.fusion.groups import Grouping
from compiler.fusion.storage import SharedCat, Storage
from compiler.ir.graph import Graph, Node
from compiler.ir.layout import ALIGNMENT, SECTOR, Strides, dense_strides, densified, memory_order
from compiler.ir.options import Switches
from compiler.lowering.ops.table import kind_of, refusal
from compiler.passes.phases import RUN

BYTES_PER_LAUNCH = 3 << 20
"""The memory traffic that takes about as long as an empty kernel."""

_CAT = "aten.cat.default"
_MOST_PIECES = 256  # Where a cat is joined to itself over and over, they double each time.
_LONG_CHAIN = 64  # To try each cat of a longer one in turn would take cubic time.
_MOST_REPEATS = 4  # Each is a further output of the piece's kernel.
_FEW_PIECES = 3  # A reader that inlines a cat issues a masked load for each piece. So few cost nothing.


def shared_cats(graph: Graph, grouping: Grouping, storage: Storage, switches: Switches) -> list[SharedCat]:
    """`grouping` and `storage` say what would happen if none were shared."""

    def are_alike(one: Node, other: Node) -> bool:
        return _dim(one) == _dim(other) and grouping.phase[one] == grouping.phase[other]

    pieces: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op == _CAT and grouping.phase[node] >= RUN and not refusal(node, grouping.device):
            pieces[node] = []
            for piece in node.args["tensors"]:
                is_nested = piece in pieces and are_alike(piece, node) and len(pieces[piece]) < _MOST_PIECES
                pieces[node] += pieces[piece] if is_nested else [piece]
    copied = storage.copied() if pieces else set()
    starting: dict[Node, list[Node]] = defaultdict(list)
    for cat, parts in pieces.items():
        starting[parts[0]].append(cat)
    chosen = []
    for whole in sorted(pieces, key=lambda cat: -len(pieces[cat])):
        if whole not in pieces:
            continue
        within = (cat for piece in dict.fromkeys(pieces[whole]) for cat in starting[piece] if cat in pieces)
        found = {cat: _find_run(pieces[cat], pieces[whole]) for cat in within if are_alike(cat, whole)}
        runs = {cat: run for cat, run in found.items() if run}
        shared = SharedCat(whole, _dim(whole), _layout(whole, runs, storage), pieces[whole], runs)
        if _is_aligned(shared) and _pays(shared, copied, grouping, storage) and switches.use("cat_in_place"):
            chosen.append(shared)
        elif len(runs) < _LONG_CHAIN:  # A cat within it may yet do better.
            continue
        for cat in runs:
            del pieces[cat]
    return chosen


def _dim(cat: Node) -> int:
    return int(cat.args["dim"]) % len(cat.shape)


def _find_run(some: list[Node], pieces: list[Node]) -> range | None:
    starts = (start for start, piece in enumerate(pieces) if piece is some[0])
    return next((range(start, start + len(some)) for start in starts if pieces[start:][: len(some)] == some), None)


def _layout(whole: Node, runs: dict[Node, range], storage: Storage) -> Strides:
    """The one that its readers have asked for, or else those of a cat within it."""
    for cat in (whole, *runs):
        if stored := storage.buffers_of(cat):
            strides = stored[0].type.strides
            return strides if cat is whole else dense_strides(whole.shape, memory_order(strides))
    return densified(whole.shape, storage.layouts[whole])


def _is_aligned(shared: SharedCat) -> bool:
    """Kernels count on aligned outputs, for vector stores and TMA."""
    step = shared.strides[shared.dim] * shared.node.dtype.itemsize
    lengths = [piece.shape[shared.dim] * step for piece in shared.pieces]
    return all(length % ALIGNMENT == 0 and length >= SECTOR for length in lengths)


def _pays(shared: SharedCat, copied: set[Node], grouping: Grouping, storage: Storage) -> bool:
    """Each piece that no kernel of ours writes anyway takes a launch of its own."""

    def is_free(piece: Node) -> bool:
        stored = storage.buffers_of(piece) if kind_of(piece) != "view" else []
        writer = grouping.group_of.get(piece) or (stored[0].writer if stored else None)
        return bool(writer and writer.takes_any_output and writer.phase == grouping.phase[shared.node])

    if max(Counter(shared.pieces).values()) > _MOST_REPEATS:
        return False
    free = [piece.type.numel * piece.dtype.itemsize * is_free(piece) for piece in shared.pieces]
    launches = free.count(0)
    if saved := [sum(free[run.start : run.stop]) for cat, run in shared.runs.items() if cat in copied]:
        return 2 * sum(saved) > max(0, launches - len(saved)) * BYTES_PER_LAUNCH
    return len(shared.pieces) > _FEW_PIECES and launches <= len(shared.runs) // _FEW_PIECES and any(free)
