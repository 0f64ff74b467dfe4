"""Decides which parts of a bias or mask an attention kernel computes itself."""

from collections.abc import Container, Iterable

from compiler.fusion.strides import view_base
from compiler.ir.graph import Node, post_order, sources_of
from compiler.lowering.ops.table import ATTENTION, LOWERINGS, kind_of, refusal
from compiler.passes.biases import CACHED_BYTES, is_left_to_attention
from compiler.passes.handwritten import Attention

_MOST_WORK = 8  # For each score, in additions.
_MOST_BYTES = 4  # Read for each score.


def score_terms(nodes: Iterable[Node], matches: Iterable[Attention]) -> set[Node]:
    """Every attention's biases and masks."""
    masks = {node.args["mask"] for node in nodes if node.op == ATTENTION and node.args["mask"]}
    return masks | {term for match in matches for term in match.terms}


def unstored_score_terms(terms: Iterable[Node], device: str) -> set[Node]:
    """The ops that build a large bias or mask from smaller tensors, where redoing them is cheaper than reading it."""
    return {node for term in terms for node in _cheaper_unstored(view_base(term), device)}


def _cheaper_unstored(term: Node, device: str) -> set[Node]:
    """Best is to compute all but vectors, as ALiBi allows. Next best is to compute what has the term's full size."""
    if term.type.numel * term.dtype.itemsize <= CACHED_BYTES:
        return set()
    return _cheap_ops(term, max(term.shape[-2:]) + 1, device) or _cheap_ops(term, term.type.numel, device)


def _cheap_ops(term: Node, smallest: int, device: str) -> set[Node]:
    """The term's pointwise ops with at least so many elements, or none if they would cost too much for each score."""
    ops: set[Node] = set()
    parts: set[Node] = set()
    pending = [term]
    while pending:
        node = pending.pop()
        if node.type.numel < smallest or kind_of(node) != "pointwise" or refusal(node, device):
            parts.add(node)
        elif node not in ops:
            ops.add(node)
            pending += map(view_base, node.operands)
    # A part that is only a row or a column of the scores costs next to nothing.
    matrices = [part for part in parts if part.type.numel > max(term.shape[-2:]) and min(part.shape[-2:]) > 1]
    is_cheap = sum(LOWERINGS[node.op].cost for node in ops) <= _MOST_WORK
    reads_little = sum(part.dtype.itemsize for part in matrices) <= max(_MOST_BYTES, 2 * term.dtype.itemsize)
    are_smaller = all(part.type.numel < term.type.numel or is_left_to_attention(part) for part in parts)
    return ops if is_cheap and reads_little and are_smaller else set()


def inlined_gathers(nodes: Iterable[Node]) -> set[Node]:
    """The lookups that attention does for itself, each with the clamp and the cast of its narrow indices."""
    gathers = [node for node in nodes if is_left_to_attention(node)]
    return {each for node in gathers for each in (node, node.args["indices"], node.args["indices"].source)}


def sorted_masks(matches: Iterable[Attention]) -> set[Node]:
    """The ops that join the masks of handwritten attention into one, only for its tiles to be sorted."""
    hinted = [match for match in matches if "tile_order" in match.result.args]
    terms = _ancestors((term for match in hinted for term in match.terms), ())
    sorting = _ancestors((match.result.args["tile_order"] for match in hinted), terms)
    peaks = [node for node in sorting if node.op == "aten.amax.default"]
    return {node for node in _ancestors(peaks, terms) if kind_of(node) == "pointwise"}


def _ancestors(nodes: Iterable[Node], known: Container[Node]) -> set[Node]:
    """The nodes and all that they depend on, as far back as those that are `known`."""
    found: set[Node] = set()
    for root in nodes:
        for node in post_order(root, lambda node: [each for each in node.operands if each not in known], found):
            found.add(node)
    return found


def pinned_parts(term: Node, unstored: Container[Node]) -> list[Node]:
    """The small tensors that a gathered bias is read from, in the layouts that `passes.biases` chose."""

    def is_inlined(node: Node) -> bool:
        return node.op != "nbtune.restride" and (kind_of(node) == "view" or node in unstored)

    return [node for node in sources_of(term, is_inlined) if node.op == "nbtune.restride"]


def normed_keys(nodes: Iterable[Node], matches: Iterable[Attention]) -> set[Node]:
    """Keys whose norms attention needs. If they are computed, the reduction can do that and store them."""
    keys = {node.args["key"] for node in nodes if node.op == ATTENTION and "key_norms" in node.args}
    return keys | {view_base(match.scores.operands[1]) for match in matches if "key_norms" in match.result.args}
