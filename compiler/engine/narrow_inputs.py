"""The narrow copies that one graph reads, as further inputs that follow its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from compiler.ir.graph import Graph, Node, Role, TensorType, input_node
from compiler.narrow.formats import Format
from compiler.narrow.layers import Projection
from compiler.narrow.rewrite import Narrowed, narrowed
from compiler.narrow.weights import NarrowWeight

Source = Callable[[Tensor, Format], NarrowWeight]


class NarrowInputs:
    def __init__(
        self, formats: Mapping[Projection, Format], tensors: Sequence[Tensor], source: Source, role: Role = "constant"
    ) -> None:
        """`tensors` has the graph's weights, each at its position."""
        self.formats, self._source = formats, source
        self._readers = {_key(each, format): each for each, format in formats.items()}
        self.follow(tensors)
        self._nodes = {
            key: [input_node(TensorType.of(each), role) for each in weight.tensors]
            for key, weight in self._weights.items()
        }

    @property
    def places(self) -> list[int]:
        """Of the weights that are narrowed."""
        return [each.place for each in self._readers.values()]

    @property
    def by_address(self) -> dict[int, Format]:
        addresses = dict(zip(self.places, self.addresses, strict=True))
        return {addresses[each.place]: format for each, format in self.formats.items()}

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for weight in self._weights.values() for tensor in weight.tensors]

    @property
    def nodes(self) -> list[Node]:
        return [node for nodes in self._nodes.values() for node in nodes]

    @property
    def parts(self) -> list[tuple[int, str]]:
        """For each new input, its weight's position and a name."""
        names = ("codes", "scales", "longest_row")
        return [
            (at, f"{form}{'' if by_rows else '_t'}_{name}") for at, by_rows, form in self._readers for name in names
        ]

    def follow(self, tensors: Sequence[Tensor]) -> None:
        """Narrows the weights as they are now. The copy of one that has not moved stays where it is."""
        self.addresses = [tensors[place].data_ptr() for place in self.places]
        self._weights = {
            key: self._source(each.matrix(tensors[each.place]), self.formats[each])
            for key, each in self._readers.items()
        }

    def rewrite(self, graph: Graph) -> Graph:
        """The new inputs come last."""
        found = {each.node: Narrowed(format, *self._nodes[_key(each, format)]) for each, format in self.formats.items()}
        return narrowed(graph, found, [*graph.inputs, *self.nodes])


def _key(projection: Projection, format: Format) -> tuple[int, bool, str]:
    return projection.place, projection.is_transposed, format.weights
